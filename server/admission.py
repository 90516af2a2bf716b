"""The limits across requests: how many may wait, and how much memory all may hold."""

from collections import defaultdict
from typing import Protocol

from logitd.errors import InvalidRequestError, OverloadedError
from logitd.server.settings import MIB, ServerSettings


class Entrant(Protocol):
    client: str

    def interrupt(self, error: Exception) -> None: ...


class Admission:
    """For the event loop only."""

    def __init__(self, settings: ServerSettings) -> None:
        self.charges: dict[Entrant, int] = {}  # Bytes, for each open request.
        self.charged = 0
        self._budget = int(settings.max_result_memory_mib * MIB)
        self._most_queued = settings.max_queued_requests
        self._queues: defaultdict[str, dict[Entrant, None]] = defaultdict(dict)  # By client, oldest first.

    def open(self, entrant: Entrant) -> None:
        self.charges[entrant] = 0

    def close(self, entrant: Entrant) -> None:
        self.charged -= self.charges.pop(entrant, 0)
        self.dequeue(entrant)

    def enqueue(self, entrant: Entrant) -> None:
        """In a full queue, the client that has the most places loses its newest."""
        own = self._queues[entrant.client]
        if sum(map(len, self._queues.values())) >= self._most_queued:
            full = OverloadedError(f"{self._most_queued} requests are waiting already (--max-queued-requests)")
            longest = max(self._queues.values(), key=len)
            if len(longest) <= len(own) + 1:
                raise full
            self._drop(next(reversed(longest)), full)
        own[entrant] = None

    def dequeue(self, entrant: Entrant) -> None:
        self._queues[entrant.client].pop(entrant, None)

    def reserve(self, entrant: Entrant, size: int) -> None:
        """Raise a request's charge to `size` bytes, or refuse it."""
        if size > self._budget:
            limit = f"the server allows {self._budget / MIB:g} MiB for all requests (--max-result-memory-mib)"
            raise InvalidRequestError(f"this request needs {size / MIB:,.1f} MiB, and {limit}")
        if self.charged + size - self.charges.get(entrant, 0) > self._budget:
            raise _out_of_memory()
        self.charge(entrant, size)

    def charge(self, entrant: Entrant, size: int) -> None:
        """Note what a request holds now. Past the budget, the one that holds the most is dropped."""
        if entrant not in self.charges:
            return
        self.charged += size - self.charges[entrant]
        self.charges[entrant] = size
        if self.charged > self._budget:
            self._drop(max(self.charges, key=self.charges.__getitem__), _out_of_memory())

    def interrupt_all(self, error: Exception) -> None:
        for entrant in self.charges:
            entrant.interrupt(error)

    def _drop(self, entrant: Entrant, error: Exception) -> None:
        entrant.interrupt(error)
        self.close(entrant)


def _out_of_memory() -> OverloadedError:
    return OverloadedError("the server's memory for results is full (--max-result-memory-mib)")
