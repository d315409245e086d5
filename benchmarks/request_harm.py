"""What one client can cost a server and its other clients. Needs Linux, and GPT-2's tokenizer.

    python benchmarks/request_harm.py [ROW ...]

Each row of `request_harm_rows.py` runs on a new server, at a tenth of its size and then at all of
it, while a bystander sends small requests. The server has 4 GB of address space and 1,024 files.
Its processor time includes the bystander's requests. The constants below are the targets.
"""

import argparse
import json
import resource
import sys
import tempfile
import threading
import time
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import hf_hub_download
from request_harm_rows import ROWS, Row
from request_harm_server import Failure, Server
from synthetic_llama import Sizes, grow_checkpoint

from trtstack_builder import BuildOptions, build_engine

POSITIONS = 131_072
TEMPLATE = "{{ tools | tojson if tools }}{% for m in messages %}{{ m | tojson }}{% endfor %}"
REFUSAL_SECONDS, REFUSAL_MB, BYSTANDER_SECONDS = 1, 200, 0.25
# Ten times the size may cost twenty times as much, beyond what is too little to measure.
GROWTH, SLACK_SECONDS, SLACK_MB = 20, 0.5, 50
AFTERWARDS_SECONDS, AFTERWARDS_BUSY = 0.4, 0.1  # how long the server is watched, and may work


@dataclass
class Cost:
    outcome: str
    seconds: float  # of the server's processors
    megabytes: float
    bystander: float
    faults: list[str]


def build(folder: Path, vocabulary: int) -> Path:
    """A tiny random Llama, with the first tokens of GPT-2's vocabulary."""
    (checkpoint := folder / f"checkpoint-{vocabulary}").mkdir()
    grow_checkpoint(checkpoint, Sizes(vocabulary, 32, 64, heads=1, kv_heads=1), layers=1)
    config = json.loads((checkpoint / "config.json").read_text())
    config |= {"max_position_embeddings": POSITIONS, "eos_token_id": vocabulary - 1}
    source = Path(hf_hub_download("openai-community/gpt2", "tokenizer.json"))
    tokenizer = json.loads(source.read_bytes())
    model, [end] = tokenizer["model"], tokenizer["added_tokens"]
    end["id"] = vocabulary - 1
    model["vocab"] = {text: id for text, id in model["vocab"].items() if id < end["id"]}
    model["merges"] = model["merges"][: end["id"] - 256]
    files = {"config": config, "tokenizer": tokenizer}
    for name, content in (files | {"tokenizer_config": {"chat_template": TEMPLATE}}).items():
        (checkpoint / f"{name}.json").write_text(json.dumps(content))
    return build_engine(checkpoint, folder / f"engine-{vocabulary}", BuildOptions()).path


class Bystander(threading.Thread):
    """Asks for four tokens on a new connection, twenty times a second."""

    def __init__(self, server: Server) -> None:
        super().__init__()
        self.longest_wait = 0.0
        self.faults: set[str] = set()
        self.done = threading.Event()
        self._server = server

    def run(self) -> None:
        while not self.done.is_set():
            start = time.perf_counter()
            try:
                self._server.ask_a_little()
            except (Failure, OSError) as error:
                if self._server.is_stopping:
                    return
                self.faults.add(f"the bystander: {error}")
            self.longest_wait = max(self.longest_wait, time.perf_counter() - start)
            self.done.wait(0.05)


def measure(server: Server, row: Row, size: int, idle_megabytes: float) -> Cost:
    before, bystander, outcome, faults = server.cpu_seconds(), Bystander(server), "", []
    bystander.start()
    try:
        outcome = row.act(server, size)
    except (Failure, OSError) as error:
        faults.append(str(error))
    finally:
        server.close_connections()
        bystander.done.set()
        bystander.join()
    at_the_end = server.cpu_seconds()
    time.sleep(AFTERWARDS_SECONDS)
    after = server.cpu_seconds()
    if after - at_the_end > AFTERWARDS_BUSY:
        faults.append("its work goes on")
    if bystander.longest_wait > BYSTANDER_SECONDS:
        faults.append("the bystander waits")
    megabytes = server.peak_megabytes() - idle_megabytes
    allowed_seconds = REFUSAL_SECONDS * (size if row.many else 1)
    if row.refused and (after - before > allowed_seconds or megabytes > REFUSAL_MB):
        faults.append("the refusal is costly")
    return Cost(
        outcome, after - before, megabytes, bystander.longest_wait, faults + list(bystander.faults)
    )


def run_row(engine: Path, row: Row) -> list[Cost]:
    costs = []
    for size in (max(1, row.size // 10), row.size):
        with Server(engine, row.options) as server:
            costs.append(measure(server, row, size, server.warm_up()))
    small, large = costs
    if (row.many or not row.refused) and (
        large.seconds > GROWTH * small.seconds + SLACK_SECONDS
        or large.megabytes > GROWTH * small.megabytes + SLACK_MB
    ):
        large.faults.append("it grows faster than its size")
    return costs


def main() -> None:
    parser = argparse.ArgumentParser(description="Measures what one client can cost the others.")
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"of: {', '.join(ROWS)}")
    names = parser.parse_args().rows or list(ROWS)
    if unknown := set(names) - set(ROWS):
        parser.error(f"there is no row {', '.join(sorted(unknown))}")
    _, files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (files, files))
    print("| Row | Input, with N | N | Outcome | Seconds | MB | Bystander's wait | Verdict |")
    print("|---" * 8 + "|")
    failed = False
    with tempfile.TemporaryDirectory() as folder:
        sizes = {ROWS[name].vocabulary for name in names}
        engines = {vocabulary: build(Path(folder), vocabulary) for vocabulary in sizes}
        for name in names:
            row = ROWS[name]
            small, large = run_row(engines[row.vocabulary], row)
            faults = sorted({*small.faults, *large.faults})
            failed |= bool(faults)
            print(
                f"| {name} | {row.title} | {max(1, row.size // 10):,}; {row.size:,} "
                f"| {'; '.join(dict.fromkeys([small.outcome, large.outcome]))} "
                f"| {small.seconds:.2f}; {large.seconds:.2f} "
                f"| {small.megabytes:.0f}; {large.megabytes:.0f} "
                f"| {small.bystander:.2f}; {large.bystander:.2f} "
                f"| {'FAIL: ' + ', '.join(faults) if faults else 'pass'} |",
                flush=True,
            )
    sys.exit(failed)


if __name__ == "__main__":
    main()
