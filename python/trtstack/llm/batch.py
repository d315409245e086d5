"""Runs several requests to their ends, as one."""

import queue
from collections.abc import Callable

from trtstack.llm.deltas import Deltas
from trtstack.llm.dispatcher import Dispatcher, Event, Job
from trtstack.llm.generation import Update
from trtstack.llm.outputs import RequestError, RequestOutput, as_request_error
from trtstack.llm.requests import PreparedRequest


def run_batch(
    dispatcher: Dispatcher, requests: list[PreparedRequest], progress: Callable[[int], object]
) -> list[RequestOutput]:
    """If one request fails, the others are cancelled and a RequestError names it.

    `progress` is told how many have finished.
    """
    events: queue.SimpleQueue[tuple[int, Event]] = queue.SimpleQueue()

    def make_job(index: int) -> Job:
        prepared = requests[index]
        return dispatcher.job(prepared.request, prepared.text, lambda e: events.put((index, e)))

    jobs = [make_job(index) for index in range(len(requests))]
    updates: list[list[Update]] = [[] for _ in jobs]
    errors: dict[int, RequestError] = {}
    unfinished = len(jobs)
    with dispatcher.running(jobs):
        while unfinished:  # after an error too, so that nothing is running when it is raised
            index, event = events.get()
            if isinstance(event, Update):
                updates[index].append(event)
                if event.finished:
                    unfinished -= 1
                    progress(len(jobs) - unfinished)
                continue
            if not errors:
                for job in jobs:
                    job.cancel()
            errors[index] = event
            unfinished -= 1
    if errors:
        with as_request_error(f"prompt {min(errors)}: "):
            raise errors[min(errors)]
    return [
        Deltas(prepared, dispatcher.tokenizer).whole(its_updates)
        for prepared, its_updates in zip(requests, updates, strict=True)
    ]
