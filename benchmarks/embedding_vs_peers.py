"""Embeds texts of mixed lengths in int8 with trtstack, ONNX Runtime and OpenVINO.

MODEL is a BERT with mean pooling, ONNX a hub repository with its onnx/model.onnx, and FOLDER keeps
the peers' models. The texts are paragraphs of Python's own help topics, alone or several in a row.
Each side is timed from text to normalized
embedding, on as many threads. A peer sorts the texts by length and pads each batch, as
sentence-transformers does, and keeps its fastest model and batch size. Then the sides take turns,
and each reports its best time, and its cosines to trtstack's float32 embeddings.
"""

import json
import random
import subprocess
import sys
import time
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import click
import numpy as np

from trtstack import LLM, _executor

WORKER = Path(__file__).parent / "cpu" / "encoder_worker.py"
PEERS = {
    "ONNX Runtime": ["dynamic_fused.onnx", "dynamic.onnx"],
    "OpenVINO": ["static.xml", "onnx.xml", "dynamic.xml"],
}
BATCH_SIZES = (1, 2, 4, 8, 16, 32)


def mixed_texts(count: int) -> list[str]:
    """Queries, sentences and passages."""
    blocks = (block for name in sorted(topics) for block in topics[name].split("\n\n"))
    paragraphs = [" ".join(block.split()) for block in blocks if block[:1].isalpha()]
    chance = random.Random(0)
    starts = chance.sample(range(len(paragraphs) - 4), count)
    return [" ".join(paragraphs[at : at + chance.choice((1, 1, 2, 4))]) for at in starts]


class Peers:
    def __init__(self, python: Path, folder: Path, threads: int) -> None:
        command = [python, WORKER, "time", folder, str(threads)]
        self.process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )

    def seconds(self, job: dict[str, Any]) -> float:
        assert self.process.stdin is not None
        assert self.process.stdout is not None
        print(json.dumps(job), file=self.process.stdin, flush=True)
        for line in self.process.stdout:
            if line.startswith("seconds: "):
                return float(line.split()[1])
        raise click.ClickException("the peer gave no timing; its error is above")

    def best_job(self, models: list[str]) -> dict[str, Any]:
        def trial(model: str, size: int) -> float:
            seconds = self.seconds({"model": model, "batch_size": size})
            click.echo(f"{model} in batches of {size}: {seconds:.3f} s", err=True)
            return seconds

        model = min(models, key=lambda each: trial(each, 4))
        return {"model": model, "batch_size": min(BATCH_SIZES, key=lambda n: trial(model, n))}


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("model")
@click.argument("onnx")
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path))
@click.option(
    "--python",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    default=sys.executable,
    help="One that has onnxruntime, openvino, nncf, torch and transformers.",
)
@click.option("--threads", type=click.IntRange(1), default=lambda: _executor.cpu_info()["threads"])
@click.option("--texts", "count", type=click.IntRange(32, 1000), default=200)
@click.option("--repeats", type=click.IntRange(1), default=5)
def main(
    model: str, onnx: str, folder: Path, python: Path, threads: int, count: int, repeats: int
) -> None:
    texts = mixed_texts(count)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "texts.json").write_text(json.dumps(texts))

    def embed(llm: LLM) -> Any:
        return [out.outputs.embedding for out in llm.embed(texts, truncate_prompt_tokens=-1)]

    with LLM(model, target="cpu", dtype="float32", num_threads=threads) as exact:
        outputs = exact.embed(texts, truncate_prompt_tokens=-1)
        longest = exact.limits.max_seq_len
    expected = np.array([out.outputs.embedding for out in outputs])
    lengths = [len(out.prompt_token_ids) for out in outputs]
    click.echo(f"{count} texts of {min(lengths)} to {max(lengths)} tokens, {sum(lengths)} in all")
    if not (folder / "dynamic.xml").exists():
        subprocess.run([python, WORKER, "make", folder, model, onnx, str(longest)], check=True)

    peers = Peers(python, folder, threads)
    jobs = {name: peers.best_job(models) for name, models in PEERS.items()}
    times: dict[str, list[float]] = {name: [] for name in ("trtstack", *jobs)}
    found = {}
    with peers.process, LLM(model, target="cpu", qformat="int8", num_threads=threads) as llm:
        for _ in range(repeats):
            for name, job in jobs.items():
                times[name].append(peers.seconds(job))
                found[name] = np.load(folder / "embeddings.npy")
                time.sleep(0.3)  # its threads spin for a while
            start = time.perf_counter()
            found["trtstack"] = embed(llm)
            times["trtstack"].append(time.perf_counter() - start)

    click.echo("| | Tokens/s | Mean cosine | Least | Settings |\n|---|---|---|---|---|")
    for name, seconds in times.items():
        cosines = (found[name] * expected).sum(axis=1) / np.linalg.norm(expected, axis=1)
        cosines /= np.linalg.norm(found[name], axis=1)
        figures = f"{sum(lengths) / min(seconds):,.0f} | {cosines.mean():.4f} | {cosines.min():.4f}"
        click.echo(f"| {name} | {figures} | {' '.join(map(str, jobs.get(name, {}).values()))} |")
    ratio = min(min(times[name]) for name in jobs) / min(times["trtstack"])
    click.echo(f"trtstack is {ratio:.2f}x as fast as the faster peer")


if __name__ == "__main__":
    main()
