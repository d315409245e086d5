"""Runs the prompts of one request, and collects what their sequences generate."""

import asyncio
import functools
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from trtstack.conversation import Part
from trtstack.executor import Result, ScoredTokens
from trtstack.frontend.failures import Cause, Failure
from trtstack.frontend.metrics import Metrics
from trtstack.llm import LLM, Job, PreparedRequest, RequestError, Update


@dataclass(slots=True)
class Piece:
    """What one choice has generated since it was last read."""

    texts: list[str] = field(default_factory=list)
    parts: list[Part] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)
    scored_tokens: ScoredTokens = field(default_factory=ScoredTokens)
    finish_reason: str | None = None
    stop_reason: int | str | None = None


class Usage(NamedTuple):
    prompt_tokens: int
    cached_tokens: int  # of those
    generated_tokens: int


class Choices:
    """Lives on the event loop. Choice `i` is sequence `i % n` of prompt `i // n`.

    Updates are merged as they come, so a slow reader gets fewer and longer chunks, and never
    costs more memory than its whole answer.
    """

    def __init__(self, prompts: Sequence[PreparedRequest], metrics: Metrics, arrival: float):
        self.prompts = prompts
        self.n = prompts[0].params.n
        self.scored_prompts: dict[int, ScoredTokens] = {}
        self.finished = False
        self.finish_reasons: set[str] = set()
        self._metrics = metrics
        self._arrival = arrival
        self._submitted = arrival
        self._scheduled: float | None = None  # each of these is that of the first prompt to answer
        self._first_token: float | None = None
        self._jobs: list[Job] = []
        self._unfinished = len(prompts) * self.n
        self._pieces: dict[int, Piece] = {}
        self._last_token_times: dict[int, float] = {}
        self._cached_tokens: dict[int, int] = {}  # by prompt
        self._generated_tokens = 0
        self._error: Exception | None = None
        self._loop = asyncio.get_running_loop()
        self._reader: asyncio.Future[None] | None = None

    def start(self, llm: LLM) -> None:
        """Runs on a thread, since each prompt and its settings are copied."""
        self._submitted = time.monotonic()
        for index, prompt in enumerate(self.prompts):
            receive = functools.partial(self._receive, index)
            try:
                job = llm.submit(prompt.request, receive, text=prompt.text, loop=self._loop)
                self._jobs.append(job)
            except RequestError as error:
                raise _failure_of(error) from None
            except RuntimeError as error:
                raise Failure(f"the engine takes no requests: {error}", Cause.UNAVAILABLE) from None
            if self._error is not None:  # `end` may have missed this job
                job.cancel()
                return

    def end(self, error: Exception) -> None:
        """Cancels what is unfinished. The reader gets `error` in its place."""
        jobs, self._jobs = self._jobs, []  # they refer to this object, and would keep its prompts
        if self.finished or self._error is not None:
            return
        self._error = error
        self._metrics.finish_reasons["abort"] += self._unfinished
        for job in jobs:
            job.cancel()
        self._wake_reader()

    async def read(self, *, to_the_end: bool = False) -> dict[int, Piece]:
        """Waits for something new. It is the last if `finished` is set when this returns."""
        while self._error is None and not self.finished and (to_the_end or not self._pieces):
            self._reader = self._loop.create_future()
            await self._reader
        if self._error is not None:
            raise self._error
        pieces, self._pieces = self._pieces, {}
        return pieces

    def usage(self) -> Usage:
        prompt_tokens = sum(len(prompt.token_ids) for prompt in self.prompts)
        return Usage(prompt_tokens, sum(self._cached_tokens.values()), self._generated_tokens)

    def phases(self) -> dict[str, tuple[float, float]]:
        """The start and the end of those that it has reached."""
        if self._scheduled is None:
            return {}
        found = {"queue": (self._submitted, self._scheduled)}
        if self._first_token is not None:
            first = max(self._scheduled, self._first_token)
            found["prefill"] = self._scheduled, first
            found["decode"] = first, max(first, *self._last_token_times.values())
        return found

    def _receive(self, prompt_index: int, event: Update | RequestError) -> None:
        if self._error is not None:
            return
        if isinstance(event, RequestError):
            self.end(_failure_of(event))
            return
        if event.finish_reason == "abort":
            self.end(Failure("the engine has stopped", Cause.UNAVAILABLE))
            return
        result = event.result
        choice = prompt_index * self.n + result.sequence_index
        piece = self._pieces.get(choice)
        if piece is None:
            piece = self._pieces[choice] = Piece()
        piece.texts.append(event.text)
        piece.parts += event.parts
        piece.token_ids += event.token_ids
        if result.top_log_probs:
            piece.scored_tokens += event.scored_tokens
        if prompt_index not in self.scored_prompts and result.prompt_log_probs is not None:
            self.scored_prompts[prompt_index] = result.prompt_log_probs
        if prompt_index not in self._cached_tokens:
            self._count_prompt(prompt_index, result)
        if event.token_ids:
            self._count_tokens(choice, len(event.token_ids), result)
        if event.finish_reason is not None:
            piece.finish_reason = event.finish_reason
            piece.stop_reason = self.prompts[prompt_index].stop_reason(event)
            self._count_end(event.finish_reason)
        self._wake_reader()

    def _wake_reader(self) -> None:
        if self._reader is not None and not self._reader.done():
            self._reader.set_result(None)

    def _count_prompt(self, prompt_index: int, result: Result) -> None:
        self._cached_tokens[prompt_index] = result.num_cached_tokens
        self._metrics.cached_tokens += result.num_cached_tokens
        self._metrics.prompt_tokens += len(self.prompts[prompt_index].token_ids)
        self._metrics.prompt_length.observe(len(self.prompts[prompt_index].token_ids))
        if result.queue_seconds is not None:
            self._metrics.phases["queue"].observe(result.queue_seconds)
            self._scheduled = self._scheduled or self._submitted + result.queue_seconds

    def _count_tokens(self, choice: int, count: int, result: Result) -> None:
        self._generated_tokens += count
        self._metrics.generated_tokens += count
        now = time.monotonic()
        previous = self._last_token_times.get(choice)
        self._last_token_times[choice] = now
        if previous is None:
            previous, count = min(now, self._first_token_time(result) or now), count - 1
            self._metrics.time_to_first_token.observe(previous - self._arrival)
            self._first_token = self._first_token or previous
        if count:
            self._metrics.inter_token_latency.observe((now - previous) / count, count)

    def _first_token_time(self, result: Result) -> float | None:
        """A sequence that is not streamed comes all at once, with the executor's own timings."""
        timing = result.request_perf_metrics and result.request_perf_metrics.timing_metrics
        if not timing or timing.first_token_time is None:
            return None
        return self._submitted + (timing.first_token_time - timing.arrival_time).total_seconds()

    def _count_end(self, finish_reason: str) -> None:
        self._metrics.finish_reasons[finish_reason] += 1
        self.finish_reasons.add(finish_reason)
        self._unfinished -= 1
        if self._unfinished == 0:
            self.finished = True
            self._metrics.request_duration.observe(time.monotonic() - self._arrival)
            self._metrics.output_length.observe(self._generated_tokens)
            for name, (start, end) in self.phases().items():
                if name != "queue":  # which each prompt has counted
                    self._metrics.phases[name].observe(end - start)


def _failure_of(error: RequestError) -> Failure:
    return Failure(str(error), Cause.REFUSED if error.refused else Cause.FAILED)
