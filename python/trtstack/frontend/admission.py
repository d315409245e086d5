"""Counts what each request holds, from its first byte to the last of its reply."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from trtstack.frontend.failures import Cause, Failure

_SMALL = 64 << 10  # bytes: a request of no more is never refused for the sizes of others


@dataclass(eq=False, slots=True)
class Ticket:
    """One request's place. `end` stops the request, whose client gets the error."""

    end: Callable[[Exception], None]
    sequences: int = 0
    size: int = 0  # bytes


class Admission:
    """Lives on the event loop.

    Sending nothing costs a client nothing. So when there is no room, the requests whose bodies
    are still to come give up their places, the one that has been silent the longest first.
    """

    def __init__(self, max_requests: int, max_sequences: int, max_size: int) -> None:
        self.sequences = 0
        self._size = 0
        self._max_requests = max_requests
        self._max_sequences = max_sequences
        self._max_size = max_size
        self._tickets: set[Ticket] = set()
        self._arriving: dict[Ticket, None] = {}  # the longest silent first

    @contextlib.contextmanager
    def ticket(self, end: Callable[[Exception], None]) -> Iterator[Ticket]:
        ticket = Ticket(end)
        try:
            excess = len(self._tickets) + 1 - self._max_requests
            limit = f"{self._max_requests} requests, which `ulimit -n` sets"
            self._make_room(excess, lambda _: 1, limit)
            self._tickets.add(ticket)
            self.hold(ticket, sequences=1, size=0, arriving=True)
            yield ticket
        finally:
            self._release(ticket)

    def hold(self, ticket: Ticket, *, sequences: int, size: int, arriving: bool = False) -> None:
        """Changes what `ticket` holds, or raises Failure."""
        if ticket not in self._tickets:  # it gave way, and has yet to notice
            raise _gave_way()
        self._arriving.pop(ticket, None)
        if sequences > self._max_sequences or size > self._max_size:
            raise Failure(
                f"this request alone is beyond the server's limit of {self._max_sequences} "
                f"sequences or {self._max_size} bytes: lower n, or send fewer prompts",
                Cause.TOO_LARGE,
            )
        excess = self.sequences + sequences - ticket.sequences - self._max_sequences
        self._make_room(excess, lambda other: other.sequences, f"{self._max_sequences} sequences")
        if size > max(ticket.size, _SMALL):
            excess = self._size + size - ticket.size - self._max_size
            self._make_room(excess, lambda other: other.size, f"{self._max_size} bytes of requests")
        self._count(ticket, sequences, size)
        if arriving:
            self._arriving[ticket] = None

    def end_all(self, error: Exception) -> None:
        for ticket in self._tickets:
            ticket.end(error)

    def _make_room(self, excess: int, share: Callable[[Ticket], int], limit: str) -> None:
        yielding = []
        for other in self._arriving:
            if excess <= 0:
                break
            if share(other):
                excess -= share(other)
                yielding.append(other)
        if excess > 0:
            message = f"the server is busy with its limit of {limit}: try again"
            raise Failure(message, Cause.BUSY)
        for other in yielding:
            self._release(other)
            other.end(_gave_way())

    def _release(self, ticket: Ticket) -> None:
        self._count(ticket, 0, 0)
        self._tickets.discard(ticket)
        self._arriving.pop(ticket, None)

    def _count(self, ticket: Ticket, sequences: int, size: int) -> None:
        self.sequences += sequences - ticket.sequences
        self._size += size - ticket.size
        ticket.sequences, ticket.size = sequences, size


def _gave_way() -> Failure:
    message = "the server is busy, and the body had not all arrived: try again"
    return Failure(message, Cause.BUSY)
