"""Times a cpu engine on several ranks of one thread each against one rank of as many threads.

Both do the same work with no prefix reuse. They take turns, and each reports its median.
"""

import statistics
import tempfile
from pathlib import Path

import click
from cpu_workloads import Trtstack, Workload, processor_name

from trtstack.engine import Engine
from trtstack_builder import BuildOptions, build_engine


@click.command()
@click.option("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", show_default=True)
@click.option("--qformat", default="int8", show_default=True)
@click.option("--random-weights", is_flag=True, help="Build from the model's config alone.")
@click.option("--tp-size", type=click.IntRange(min=2), default=2, show_default=True)
@click.option("--repeats", type=click.IntRange(min=1), default=5, show_default=True)
@click.option(
    "--workload",
    "workloads",
    type=Workload.parse,
    multiple=True,
    default=["1x16/128", "1x512/1", "16x64/64"],
    metavar="REQUESTSxINPUT/OUTPUT",
)
def main(
    model: str,
    qformat: str,
    random_weights: bool,
    tp_size: int,
    repeats: int,
    workloads: tuple[Workload, ...],
) -> None:
    with tempfile.TemporaryDirectory() as folder:

        def build(size: int) -> Engine:
            options = BuildOptions(qformat=qformat, tp_size=size, random_weights=random_weights)
            return Engine.open(build_engine(model, Path(folder) / str(size), options).path)

        whole, split = build(1), build(tp_size)
        print(f"{model} in {qformat} on {processor_name()}\n")
        print("| Rank | MB | Share of one rank's file |\n|---|---|---|")
        for rank, size in enumerate(split.rank_bytes):
            print(f"| {rank} | {size / 1e6:.1f} | {size / whole.rank_bytes[0]:.1%} |")

        print(f"\n| Workload | 1 rank, s | {tp_size} ranks, s | Speed |\n|---|---|---|---|")
        sides = [Trtstack(engine, threads=tp_size) for engine in (whole, split)]
        for workload in workloads:
            turns = [[side.seconds(workload) for side in sides] for _ in range(repeats)]
            one, several = map(statistics.median, zip(*turns, strict=True))
            print(f"| {workload} | {one:.2f} | {several:.2f} | {one / several:.2f}x |", flush=True)
        for side in sides:
            side.executor.shutdown()


if __name__ == "__main__":
    main()
