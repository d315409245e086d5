"""Prints the size and the distance from the float32 model of engines, and of llama.cpp's formats.

Both sides are scored as `trtstack eval` does it, which is the method of `llama-perplexity
--kl-divergence`, and each against its own float32 model.
"""

import re
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

import click

from trtstack.engine import Engine
from trtstack.quality.corpus.windows import Fingerprint, read_windows
from trtstack.quality.distance import measure
from trtstack.quality.evaluation import LENGTH, WINDOWS, tokenizer_of
from trtstack.quality.reference import open_reference

Row = tuple[str, int, float, float, float]  # name, bytes, mean KL, 99th percentile, agreement
EXISTING = click.Path(exists=True, path_type=Path)


def our_rows(text: Path, engines: list[Engine], folder: Path) -> Iterator[Row]:
    source = engines[0].config["source"]
    positions = engines[0].config["pretrained_config"]["max_position_embeddings"]
    reference = open_reference(
        source["model"], source["revision"], positions, folder, lambda *_: None
    )
    windows = read_windows(text, tokenizer_of(engines[0]), WINDOWS, LENGTH, Fingerprint())
    expected = list(reference.scored_logits(windows))  # once for all engines
    for engine in engines:
        tuned_on = Fingerprint.from_json(engine.config.get("tuned_on"))
        if engine.config["source"] != source or any(map(tuned_on.occurs_in, windows)):
            raise click.ClickException(f"{engine.path} is another model, or is tuned on this text")
        found = measure(engine, windows, expected, lambda *_: None)
        size = sum(path.stat().st_size for path in engine.path.iterdir())
        yield engine.path.name, size, found.mean_kl, found.p99_kl, found.top1_agreement


def peer_rows(text: Path, programs: Path, gguf: Path, kinds: str, folder: Path) -> Iterator[Row]:
    def run(program: str, *arguments: object) -> str:
        command = [programs / program, *map(str, arguments)]
        return subprocess.check_output(command, stderr=subprocess.STDOUT, errors="replace")

    scoring = ("--ctx-size", LENGTH, "--chunks", WINDOWS, "--kl-divergence-base", folder / "logits")
    run("llama-perplexity", "--model", gguf, "--file", text, *scoring)
    for kind in kinds.split(","):
        run("llama-quantize", gguf, model := folder / "model.gguf", kind)
        report = run("llama-perplexity", "--model", model, "--kl-divergence", *scoring)
        mean, p99, same = (
            float(re.findall(rf"{label}:\s+([\d.]+)", report)[-1])
            for label in (r"Mean\s+KLD", r"99\.0%\s+KLD", "Same top p")
        )
        yield f"llama.cpp {kind}", model.stat().st_size, mean, p99, same / 100


def show(rows: Iterator[Row]) -> None:
    for name, size, mean, p99, same in rows:
        click.echo(f"| {name} | {size / 1e6:.1f} | {mean:.4f} | {p99:.3f} | {same:.1%} |")


@click.command(help=__doc__)
@click.argument("text", type=EXISTING)
@click.argument("engines", nargs=-1, type=EXISTING)
@click.option("--llama-cpp", type=EXISTING, help="The folder of llama.cpp's programs.")
@click.option("--gguf", type=EXISTING, help="The same model, converted with --outtype f32.")
@click.option("--kinds", default="Q8_0,Q4_0", show_default=True, help="llama.cpp's formats.")
def main(
    text: Path, engines: tuple[Path, ...], llama_cpp: Path | None, gguf: Path | None, kinds: str
) -> None:
    if (llama_cpp is None) != (gguf is None):
        raise click.UsageError("--llama-cpp and --gguf go together")
    click.echo("| Format | Size, MB | Mean KL | 99th percentile | Same top token |")
    click.echo("|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        if engines:
            show(our_rows(text, list(map(Engine.open, engines)), Path(folder)))
        if llama_cpp and gguf:
            show(peer_rows(text, llama_cpp.resolve(), gguf, kinds, Path(folder)))


if __name__ == "__main__":
    main()
