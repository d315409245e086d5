"""Prints the peak memory and the time of uncalibrated builds, as a checkpoint gains layers.

The checkpoint has Llama-3.2-1B's shapes, at 16 layers its 1.24 billion parameters, and random
bfloat16 values. Memory is the process's peak resident size, mapped files included. It needs Linux,
and 4 GB of temporary disk.
"""

import tempfile
from pathlib import Path

import click
from synthetic_llama import Sizes, grow_checkpoint, measure

SIZES = Sizes(vocabulary=128256, hidden=2048, intermediate=8192, heads=32, kv_heads=8)


@click.command(help=__doc__)
@click.option("--qformat", default="int4", show_default=True)
@click.option("--target", default="cpu", show_default=True)
def main(qformat: str, target: str) -> None:
    click.echo("| Layers | Parameters, millions | Peak memory, MB | CPU s |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as name:
        folder, flags = Path(name), ["--qformat", qformat, "--target", target]
        for layers in (1, 4, 16):
            parameters = grow_checkpoint(folder, SIZES, layers)
            peak, seconds = measure("build", folder, "-o", folder / "engine", *flags)
            click.echo(
                f"| {layers} | {parameters / 1e6:,.0f} | {peak / 1e6:,.0f} | {seconds:.1f} |"
            )


if __name__ == "__main__":
    main()
