"""Times a cpu engine, llama.cpp and OpenVINO GenAI on the same work, on as many threads.

Each side prefills distinct random prompts and generates a fixed number of tokens, with no prefix
reuse. trtstack and OpenVINO are timed through their Python interfaces, sampling included;
llama-batched-bench times its model calls alone. Each peer tries each of its settings on each
workload, and keeps the fastest. Then the sides take turns, and each reports its best time.
"""

import contextlib
import dataclasses
import itertools
import json
import re
import subprocess
from pathlib import Path
from typing import Any

import click
from cpu_workloads import Trtstack, Workload, open_cpu_engine, processor_name

from trtstack import __version__, _executor
from trtstack.engine import Engine

Settings = dict[str, Any]


class LlamaCpp:
    name = "llama.cpp"
    settings: tuple[Settings, ...] = (
        {"--flash-attn": "on", "--ubatch-size": 512},
        {"--flash-attn": "on", "--ubatch-size": 128},
        {"--flash-attn": "off", "--ubatch-size": 128},
    )

    def __init__(self, program: Path, gguf: Path, threads: int) -> None:
        self.program = program.absolute()
        self.options = {"--model": gguf, "--threads": threads, "--threads-batch": threads}

    def seconds(self, workload: Workload, settings: Settings) -> float:
        options = {
            "--ctx-size": workload.requests * (workload.input_tokens + workload.output_tokens),
            "-npl": workload.requests,
            "-npp": workload.input_tokens,
            "-ntg": workload.output_tokens - 1,  # steps after the prefill, which gives one token
            "--output-format": "jsonl",
        }
        arguments = itertools.chain(*(self.options | options | settings).items())
        command = [self.program, *map(str, arguments)]
        run = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
        # Not parsed as JSON: with no decode steps, the line holds a bare nan.
        total = re.search(r'"t": ([\d.]+)', run.stdout)
        if run.returncode != 0 or not total:
            raise click.ClickException(f"{self.program} gave no timing:\n{run.stderr[-1000:]}")
        return float(total[1])


def openvino_precisions() -> list[tuple[str, str]]:
    """Of its arithmetic and of its KV cache. It fails in bf16 where the processor lacks that."""
    if re.search(r"\b(avx512_bf16|amx_bf16)\b", Path("/proc/cpuinfo").read_text()):
        return [("bf16", "bf16"), ("bf16", "u8"), ("f32", "f16")]
    return [("f32", "f32"), ("f32", "f16"), ("f32", "u8")]


class OpenVino:
    name = "OpenVINO GenAI"
    settings: tuple[Settings, ...] = tuple(
        {
            "INFERENCE_PRECISION_HINT": precision,
            "KV_CACHE_PRECISION": cache,
            "max_num_batched_tokens": 1024,
        }
        for precision, cache in openvino_precisions()
    )

    def __init__(self, python: Path, gguf: Path, threads: int, vocab_size: int) -> None:
        script = Path(__file__).parent / "cpu" / "openvino_worker.py"
        command = [python.absolute(), script, gguf, str(threads), str(vocab_size)]
        self.worker = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )

    def seconds(self, workload: Workload, settings: Settings) -> float:
        job = {"workload": dataclasses.astuple(workload), "settings": settings}
        assert self.worker.stdin is not None
        assert self.worker.stdout is not None
        with contextlib.suppress(BrokenPipeError):
            print(json.dumps(job), file=self.worker.stdin, flush=True)
        for line in self.worker.stdout:
            if line.startswith("seconds: "):
                return float(line.split()[1])
        raise click.ClickException("OpenVINO gave no timing; its error is above")


Peer = LlamaCpp | OpenVino


def compare(ours: Trtstack, peers: list[Peer], workload: Workload, repeats: int) -> dict[str, Any]:
    result: dict[str, Any] = {"workload": str(workload), "trtstack": {"seconds": []}}
    for peer in peers:
        trials = [{"settings": s, "seconds": peer.seconds(workload, s)} for s in peer.settings]
        best = min(trials, key=lambda trial: trial["seconds"])
        result[peer.name] = best | {"seconds": [best["seconds"]], "trials": trials}
    ours.seconds(workload)  # in place of a trial
    for turn in range(repeats):
        for peer in peers if turn > 0 else []:
            side = result[peer.name]
            side["seconds"].append(peer.seconds(workload, side["settings"]))
        result["trtstack"]["seconds"].append(ours.seconds(workload))
    return result


def table_row(result: dict[str, Any], peers: list[Peer]) -> str:
    ours = min(result["trtstack"]["seconds"])
    theirs = [min(result[peer.name]["seconds"]) for peer in peers]
    times = " | ".join(f"{seconds:.2f}" for seconds in [ours, *theirs])
    return f"| {result['workload']} | {times} | {min(theirs) / ours:.2f}x |"


FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("engine", type=open_cpu_engine)
@click.argument("gguf", type=FILE)
@click.option("--llama-cpp", type=FILE, help="The program llama-batched-bench.")
@click.option("--openvino", type=FILE, help="A Python that has openvino-genai.")
@click.option("--threads", type=click.IntRange(1), default=lambda: _executor.cpu_info()["threads"])
@click.option("--repeats", type=click.IntRange(1), default=3)
@click.option(
    "--workload",
    "workloads",
    type=Workload.parse,
    metavar="REQUESTSxINPUT/OUTPUT",
    multiple=True,
    default=["1x128/128", "1x1024/1", "16x128/128"],
)
@click.option(
    "--json",
    "json_path",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Write every timing and setting here.",
)
def main(
    engine: Engine,
    gguf: Path,
    llama_cpp: Path | None,
    openvino: Path | None,
    threads: int,
    repeats: int,
    workloads: list[Workload],
    json_path: Path | None,
) -> None:
    if json_path and not json_path.parent.is_dir():
        raise click.BadParameter(f"there is no folder {json_path.parent}", param_hint="--json")
    if not (llama_cpp or openvino):
        raise click.UsageError("name a peer with --llama-cpp or --openvino")
    report: dict[str, Any] = {
        "processor": processor_name(),
        "threads": threads,
        "kernels": _executor.cpu_info()["kernels"],
        "version": __version__,
        "model": engine.config["source"]["model"],
        "qformat": engine.qformat,
        "gguf": gguf.name,
        "results": [],
    }
    with contextlib.ExitStack() as stack:
        ours = Trtstack(engine, threads)
        stack.enter_context(ours.executor)
        peers: list[Peer] = [LlamaCpp(llama_cpp, gguf, threads)] if llama_cpp else []
        if openvino:
            peers.append(peer := OpenVino(openvino, gguf, threads, engine.vocab_size))
            stack.enter_context(peer.worker)
        print("{model} {qformat} against {gguf}; {processor}, {threads} threads\n".format(**report))
        columns = "".join(f" {peer.name}, s |" for peer in peers)
        print(f"| Requests x input/output | trtstack, s |{columns} Speed-up on the faster |")
        print("|---" * (3 + len(peers)) + "|", flush=True)
        for workload in workloads:
            report["results"].append(compare(ours, peers, workload, repeats))
            print(table_row(report["results"][-1], peers), flush=True)
            if json_path:
                json_path.write_text(json.dumps(report, indent=2) + "\n")


if __name__ == "__main__":
    main()
