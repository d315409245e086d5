"""Overloads a real `trtstack serve`, and checks that it stays right. scripts/soak runs this.

The load comes in rounds, each on a server with the same small pool, speculation and KV tiers.
Answers are compared with those that a plain server gave to one request at a time.
"""

import argparse
import asyncio
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from random import Random
from statistics import median

import aiohttp

from robustness import soak_traffic as traffic
from robustness.soak_traffic import SoakFailure, require
from robustness.stored import ONE_RANK
from support.server import Server
from trtstack.engine import Engine

BATCH_SIZE = 4
CLIENTS = 10 * BATCH_SIZE
MAX_LENGTH = 256
ROUND_SECONDS = 10
MOST_GROWTH = 0.03  # of resident memory, from the second quarter of the rounds to the last
FEWEST_ROUNDS_FOR_MEMORY = 8

# A soak in which any of these stayed at 0 did not test what it claims to.
EXERCISED = {
    "pauses": ("preemptions_total", {}),
    "aborted sequences": ("sequences_total", {"finish_reason": "abort"}),
    "cached tokens": ("cached_tokens_total", {}),
    "drafted tokens": ("draft_tokens_total", {}),
    "blocks written to host memory": ("kv_tier_written_blocks_total", {"tier": "host"}),
    "blocks written to disk": ("kv_tier_written_blocks_total", {"tier": "disk"}),
}
REPORTED = {
    "accepted drafts": ("accepted_draft_tokens_total", {}),
    "blocks fetched from tiers": ("kv_tier_hit_blocks_total", {}),
    "generated tokens": ("generated_tokens_total", {}),
}


def _session(server):
    connector = aiohttp.TCPConnector(limit=0)
    return aiohttp.ClientSession(server.url, connector=connector, timeout=traffic.PATIENCE)


async def _solo_answers(server, requests):
    async with _session(server) as session:
        return [await traffic.whole(session, *request) for request in requests]


async def _load(server, cases, random, seconds, counts):
    async def client(session, random):
        for turn in range(sys.maxsize):
            if turn >= 4 and time.monotonic() > end:  # so that a slow machine tests no less
                return
            (path, body), solo = random.choice(cases)
            [way] = random.choices(["whole", "streamed", "cancelled", "dropped"], [3, 3, 1, 1])
            if way == "dropped":
                await traffic.drop(server.port, path, body, random)
            elif way == "cancelled":
                await traffic.cancel(session, path, body)
            else:
                send = traffic.whole if way == "whole" else traffic.streamed
                answers = await send(session, path, body)
                require(answers == solo, f"{body} gave\n{answers}\nand alone\n{solo}")
            counts[way] += 1

    end = time.monotonic() + seconds
    async with _session(server) as session:
        await asyncio.gather(*(client(session, Random(random.random())) for _ in range(CLIENTS)))


def _check_idle(server):
    for gauge in ("held_sequences", "requests_waiting", "requests_running", "kv_blocks_used"):
        server.wait_for_metric(gauge, 0)
    require(server.metric("state_slots_used") == 0, "slots of recurrent state are still held")
    faults = {"kv_tier_damaged_blocks_total": {}, "kv_tier_errors_total": {}}
    for name, labels in (faults | {"errors_total": {"status": "500"}}).items():
        require(server.metric(name, **labels) == 0, f"{name} {labels} is not 0")
    require(server.log() == "", f"the server complained:\n{server.log()}")


def _resident_bytes(server):
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return 1024 * int(status.partition("VmRSS:")[2].split()[0])


def check_memory(samples):
    """The first quarter is left for caches and the allocator to fill."""
    quarter = len(samples) // 4
    early, late = median(samples[quarter : 2 * quarter]), median(samples[-quarter:])
    summary = f"resident memory went from {early / 1e6:.1f} MB to {late / 1e6:.1f} MB"
    require(late <= early * (1 + MOST_GROWTH), summary)
    return summary


def _pressed_server(engine, scratch, draft_engine):
    block_bytes = _block_bytes(Engine.open(engine))
    return Server(
        engine,
        *("--max-batch-size", BATCH_SIZE, "--max-num-tokens", 64, "--max-seq-len", MAX_LENGTH),
        *("--kv-cache-tokens", MAX_LENGTH, "--scheduler-policy", "max_utilization"),
        *("--host-cache-size", 48 * block_bytes, "--disk-cache", scratch),
        *("--disk-cache-size", 256 * block_bytes),
        *(("--draft-engine", draft_engine) if draft_engine else ("--speculate-ngram",)),
        wait=False,
    )


def _block_bytes(engine):
    """About what one block takes in a tier."""
    model = engine.config["pretrained_config"]
    width = model["num_hidden_layers"] * model["num_key_value_heads"] * model["head_size"]
    return 4 * width * engine.config["build_config"]["tokens_per_block"]


def soak(engine, seconds, seed, *, num_requests=400, draft_engine=None, report=print):
    """Returns counts of what happened, or raises an AssertionError."""
    random, counts, resident = Random(seed), Counter(), []
    requests = traffic.make_requests(random, num_requests, MAX_LENGTH - 32)  # less a template
    with (
        tempfile.TemporaryDirectory() as scratch,
        _pressed_server(engine, scratch, draft_engine) as server,
    ):
        with Server(engine, "--max-seq-len", MAX_LENGTH, "--no-kv-reuse") as plain:
            cases = list(zip(requests, asyncio.run(_solo_answers(plain, requests)), strict=True))
        server.wait_until_ready()
        start = time.monotonic()
        while (left := start + seconds - time.monotonic()) > 0:
            asyncio.run(_load(server, cases, random, min(left, ROUND_SECONDS), counts))
            _check_idle(server)
            resident.append(_resident_bytes(server))
            report(
                f"{time.monotonic() - start:5.0f} s: {counts.total():,} requests; "
                f"idle again, with {resident[-1] / 1e6:.1f} MB resident"
            )
        for name, (metric, labels) in (EXERCISED | REPORTED).items():
            counts[name] = int(server.metric(metric, **labels))
            require(counts[name] or name in REPORTED, f"there were no {name}")
        require(server.stop() == 0, f"the server did not stop cleanly:\n{server.log()}")
    if len(resident) >= FEWEST_ROUNDS_FOR_MEMORY:
        report(check_memory(resident))
    else:
        report(f"memory is judged only after {FEWEST_ROUNDS_FOR_MEMORY * ROUND_SECONDS} s")
    return counts


def main():
    parser = argparse.ArgumentParser("scripts/soak", description=__doc__)
    parser.add_argument("--seconds", type=float, default=1200, help="default: 1200")
    parser.add_argument("--seed", type=int, default=0, help="default: 0")
    parser.add_argument("--engine", default=ONE_RANK, help="with a chat template; default: tiny")
    parser.add_argument("--draft-engine", help="default: drafts are looked up in the context")
    given = parser.parse_args()
    if not given.seconds > 0:
        parser.error("--seconds must be above 0")
    try:
        counts = soak(given.engine, given.seconds, given.seed, draft_engine=given.draft_engine)
    except (SoakFailure, ValueError) as failure:
        sys.exit(f"the soak failed with seed {given.seed}: {failure}")
    print(*(f"{count:12,} {name}" for name, count in counts.items()), "passed", sep="\n")


if __name__ == "__main__":
    main()
