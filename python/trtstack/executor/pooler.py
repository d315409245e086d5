"""Runs an engine that embeds or scores on a thread of its own, whose steps all callers share."""

import collections
import copy
import dataclasses
import math
import os
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from typing import NamedTuple

from trtstack import _executor
from trtstack.engine import Engine
from trtstack.executor.config import ExecutorConfig, ExecutorLimits
from trtstack.executor.options import Options

# The others are about generating. Those of the scheduler and of reuse have nothing to change.
_OPTIONS = {
    *("max_batch_size", "max_num_tokens", "max_seq_len", "num_threads", "profiler"),
    *("max_tokens", "free_gpu_memory_fraction", "enable_block_reuse", "capacity_scheduler_policy"),
}
_GPU_STEPS = 4  # in one call, so that the card has the next while it works
_FLOAT_BYTES = 4


class PooledText(NamedTuple):
    """As in cpp/include/trtstack/pooler.h."""

    token_ids: Sequence[int]
    pooled: int = 0
    second_text: int | None = None


@dataclasses.dataclass(eq=False)
class _Job:
    texts: Sequence[PooledText]
    future: Future[bytes] = dataclasses.field(default_factory=Future)
    num_taken: int = 0
    rows: list[bytes] = dataclasses.field(default_factory=list)

    def end(self, error: Exception | None = None) -> None:
        """Until now the future was pending, and so could be cancelled."""
        if self.future.done() or not self.future.set_running_or_notify_cancel():
            return
        if error is None:
            self.future.set_result(b"".join(self.rows))
        else:
            self.future.set_exception(error)


class Pooler:
    """Jobs give their texts in turn, so a small one never waits for all of a large one."""

    def __init__(self, engine: Engine, config: ExecutorConfig) -> None:
        if refused := next(_changed_options(config, ExecutorConfig()), None):
            raise ValueError(f"{refused} is for an engine that generates, not for {engine.path}")
        fields = _with_limits(copy.deepcopy(config, {id(config.profiler): config.profiler}), engine)
        self._native = _executor.Pooler(os.fsencode(engine.path), fields._to_native())
        self.limits = ExecutorLimits(**self._native.limits())
        self.width = self._native.width()
        self._most_tokens = self.limits.max_num_tokens * (engine.target == "cpu" or _GPU_STEPS)
        self._pid = os.getpid()
        self._jobs = collections.deque[_Job]()
        self._changed = threading.Condition()
        self._failure: str | None = None
        self._busy_since = math.inf
        self._is_closed = False
        self._thread = threading.Thread(target=self._serve, name="trtstack-pooler", daemon=True)
        self._thread.start()

    def submit(self, texts: Sequence[PooledText]) -> Future[bytes]:
        """Gives float32 [texts, width]. The texts must be within the limits.

        The future can be cancelled at any time. Its callbacks must not block.
        """
        if os.getpid() != self._pid:
            raise RuntimeError("an LLM does not survive fork(): open it in the child process")
        job = _Job(texts)
        with self._changed:
            if self._is_closed:
                raise RuntimeError("this LLM is closed")
            if texts:
                self._jobs.append(job)
                self._changed.notify()
        if not texts:
            job.end()
        return job.future

    def num_steps(self) -> int:
        return self._native.num_steps()

    def failure(self, step_timeout: float = math.inf) -> str | None:
        """Why the latest step failed, if it did. One past the timeout has hung."""
        if (age := time.monotonic() - self._busy_since) > step_timeout:
            return f"a step has run for {age:.3g} s, and the limit is {step_timeout:g}"
        return "this LLM is closed" if self._is_closed else self._failure

    def close(self) -> None:
        """Fails the jobs that are unfinished, and frees the engine's memory."""
        if os.getpid() != self._pid:
            return
        with self._changed:
            if not self._is_closed:
                self._native.stop()
            self._is_closed = True
            self._changed.notify()
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _serve(self) -> None:
        while (taken := self._take()) is not None:
            self._busy_since = time.monotonic()
            try:
                rows, self._failure = self._native.run([text for _, text in taken]), None
            except (ValueError, RuntimeError, MemoryError) as error:
                self._failure = f"the engine failed to run a step: {error}"
                for job, _ in taken:
                    job.end(RuntimeError(self.failure()))
                continue
            finally:
                self._busy_since = math.inf
            size = _FLOAT_BYTES * self.width
            for index, (job, _) in enumerate(taken):
                job.rows.append(rows[index * size : (index + 1) * size])
                if len(job.rows) == len(job.texts):
                    job.end()
        del self._native
        for job in self._jobs:
            job.end(RuntimeError(self.failure()))

    def _take(self) -> list[tuple[_Job, PooledText]] | None:
        """Waits for work. None once closed."""
        taken: list[tuple[_Job, PooledText]] = []
        room = self._most_tokens
        with self._changed:
            self._changed.wait_for(lambda: self._jobs or self._is_closed)
            while self._jobs:
                job = self._jobs[0]
                text = job.texts[job.num_taken]
                if self._is_closed or (taken and len(text.token_ids) > room):
                    break
                self._jobs.popleft()
                if job.future.done():
                    continue
                taken.append((job, text))
                room -= len(text.token_ids)
                job.num_taken += 1
                if job.num_taken < len(job.texts):
                    self._jobs.append(job)
            return None if self._is_closed else taken


def _changed_options(given: Options, default: Options) -> Iterator[str]:
    """Those that a pooler cannot honour."""
    for name, unset in vars(default).items():
        if isinstance(unset, Options):
            yield from _changed_options(getattr(given, name), unset)
        elif name not in _OPTIONS and getattr(given, name) != unset:
            yield name


def _with_limits(config: ExecutorConfig, engine: Engine) -> ExecutorConfig:
    """An encoder's step holds a whole text, and a decoder's cache need hold little more."""
    length = config.max_seq_len or engine.max_seq_len
    tokens = config.max_num_tokens or engine.config["build_config"]["max_num_tokens"]
    if engine.read_plan()["kv_groups"]:
        if config.kv_cache_config.max_tokens is None:
            config.kv_cache_config.max_tokens = length + 2 * _GPU_STEPS * tokens
    elif config.max_num_tokens is not None and tokens < length:
        raise ValueError(f"an encoder needs a max_num_tokens of at least its max_seq_len, {length}")
    elif tokens < length <= engine.config["pretrained_config"]["max_position_embeddings"]:
        config.max_num_tokens = length
    return config
