"""Prints the peak memory of calibration and of evaluation, at one depth and at ten times that.

The checkpoint has random values and Llama-3.1-70B's proportions, at a fraction of its width.
Memory is the process's peak resident size, mapped files included. It needs Linux.
"""

import tempfile
from pathlib import Path

import click
from synthetic_llama import Sizes, grow_checkpoint, measure


@click.command(help=__doc__)
@click.option("--layers", default=2, show_default=True, help="The lesser depth.")
@click.option("--width", default=512, show_default=True, help="A multiple of 512, up to 8192.")
@click.option("--target", default="cpu", show_default=True)
def main(layers: int, width: int, target: str) -> None:
    sizes = Sizes(128256 * width // 8192, width, 7 * width // 2, width // 64, width // 512)
    click.echo("| Command | Layers | Parameters, millions | Peak memory, MB | CPU s |")
    click.echo("|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as name:
        model, engine = Path(name), Path(name) / "engine"
        build = ("build", model, "-o", engine, "--target", target)
        commands = {
            "build --qformat int4_awq --kv-cache-dtype fp8 --eval": build,
            "eval": ("eval", engine),
        }
        for depth in (layers, 10 * layers):
            parameters = grow_checkpoint(model, sizes, depth) / 1e6
            for shown, start in commands.items():
                peak, seconds = measure(*start, *shown.split()[1:])
                figures = f"{depth} | {parameters:,.0f} | {peak / 1e6:,.0f} | {seconds:.0f}"
                click.echo(f"| `{shown}` | {figures} |")


if __name__ == "__main__":
    main()
