"""Starts Redis, some workers and vllm-router on 127.0.0.1, and stops them all on Ctrl-C.

    python examples/cluster/local_cluster.py ENGINE                          # two replicas
    python examples/cluster/local_cluster.py ENGINE --prefill 1 --workers 1  # disaggregated
    python examples/cluster/local_cluster.py ENGINE -- --threads 4           # flags for each worker

It needs redis-server, and `pip install vllm-router` beside trtstack's [serve] extra. The model's
name is "model". For a cuda engine, --gpus-per-worker gives each worker its own.
"""

import argparse
import contextlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

HOST = "127.0.0.1"


def free_port(wanted: int = 0) -> int:
    try:
        with socket.create_server((HOST, wanted)) as listener:
            return int(listener.getsockname()[1])
    except (OSError, OverflowError) as error:
        sys.exit(f"cannot listen on port {wanted}: {error}")


def find_program(name: str) -> str:
    path = shutil.which(name, path=Path(sys.executable).parent) or shutil.which(name)
    return path or sys.exit(f"{name} is not installed")


class Cluster:
    def __init__(self) -> None:
        self._processes: list[tuple[str, subprocess.Popen[bytes]]] = []

    def start(self, role: str, port: int, command: list[object], **env: str) -> None:
        """Returns once the process listens on `port`."""
        process = subprocess.Popen(
            [str(word) for word in command],
            stdout=sys.stderr,
            env=os.environ | env,
            start_new_session=True,  # so that Ctrl-C stops them in order, through stop()
        )
        self._processes.append((role, process))
        while True:
            self.check()
            with contextlib.suppress(OSError), socket.create_connection((HOST, port)):
                print(f"{role} at {HOST}:{port}", flush=True)
                return
            time.sleep(0.05)

    def check(self) -> None:
        for role, process in self._processes:
            if process.poll() is not None:
                sys.exit(f"the {role} has ended with status {process.returncode}")

    def stop(self) -> None:
        for signum in (signal.SIGINT, signal.SIGTERM):
            signal.signal(signum, signal.SIG_IGN)
        for _, process in reversed(self._processes):
            process.terminate()
            try:
                process.wait(45)
            except subprocess.TimeoutExpired:
                process.kill()


def start_all(cluster: Cluster, args: argparse.Namespace, worker_flags: list[str]) -> None:
    redis, trtstack, router = map(find_program, ("redis-server", "trtstack", "vllm-router"))
    router_port = free_port(args.port)

    port = free_port()
    # A cache: nothing is saved, and the least recently used blocks make room.
    as_cache = ["--save", "", "--maxmemory", args.store_size, "--maxmemory-policy", "allkeys-lru"]
    cluster.start(
        "store", port, [redis, "--bind", HOST, "--port", port, "--loglevel", "warning", *as_cache]
    )

    serve = [trtstack, "serve", args.engine, "--served-model-name", "model"]
    serve += ["--kv-store", f"redis://{HOST}:{port}"]
    count = args.prefill + args.workers
    if not args.gpus_per_worker:
        serve += ["--threads", max(1, len(os.sched_getaffinity(0)) // count)]
    urls = []
    for index in range(count):
        gpus = range(index * args.gpus_per_worker, (index + 1) * args.gpus_per_worker)
        env = {"CUDA_VISIBLE_DEVICES": ",".join(map(str, gpus))} if gpus else {}
        port = free_port()
        role = "prefill worker" if index < args.prefill else "worker"
        cluster.start(role, port, [*serve, "--port", port, *worker_flags], **env)
        urls.append(f"http://{HOST}:{port}")

    route: list[object] = [router, "--host", HOST, "--port", router_port]
    route += ["--prometheus-host", HOST, "--prometheus-port", free_port()]
    route += ["--policy", "cache_aware", "--worker-startup-check-interval", 1]
    if args.prefill:
        route.append("--vllm-pd-disaggregation")
        for index, url in enumerate(urls):
            route += ["--prefill" if index < args.prefill else "--decode", url]
    else:
        route += ["--worker-urls", *urls]
    cluster.start("router", router_port, route)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("engine")
    parser.add_argument("--workers", type=int, default=2, help="replicas, or decode workers (2)")
    parser.add_argument("--prefill", type=int, default=0, help="prefill workers (0)")
    parser.add_argument("--gpus-per-worker", type=int, default=0)
    parser.add_argument("--port", type=int, default=8000, help="the router's; 0 for any (8000)")
    parser.add_argument("--store-size", default="2gb", help="Redis's maxmemory (2gb)")
    split = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    args = parser.parse_args(sys.argv[1:split])
    if args.workers < 1 or min(args.prefill, args.gpus_per_worker) < 0:
        parser.error("--workers must be at least 1, and no count may be negative")

    for signum in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(signum, lambda *_: sys.exit(0))
    cluster = Cluster()
    try:
        start_all(cluster, args, sys.argv[split + 1 :])
        while True:
            cluster.check()
            time.sleep(0.5)
    finally:
        cluster.stop()


if __name__ == "__main__":
    main()
