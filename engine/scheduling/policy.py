"""Who goes first, and who gives way.

Clients take turns. Within a client, a better priority goes first. Within a priority, small requests take turns with
large ones. Small ones are served in order of arrival, and large ones nearly so: neighbours in a queue tend to share
a prefix, and finishing one thing at a time keeps it in the cache.
"""

from collections import Counter, OrderedDict
from collections.abc import Collection, Hashable, Iterator
from dataclasses import dataclass
from math import inf
from typing import Generic, NamedTuple, TypeVar

from logitd.engine.scheduling.sequences import ActiveRequest, Sequence, Status

K = TypeVar("K", bound=Hashable)

_LARGE_TURN = 4  # Steps' worth of work, after which a large request lets the next large one go.
PATIENCE = 256  # Steps without service, after which a request goes before all others, whatever their priority.
_PATIENCE_CHECK = 16  # One request at most is let ahead in this many steps.


class Rotation(Generic[K]):
    """Members in order. One that has used its quantum goes to the back."""

    def __init__(self, quantum: float) -> None:
        self._quantum = quantum
        self._used: OrderedDict[K, int] = OrderedDict()
        self._spent: dict[K, None] = {}

    def __bool__(self) -> bool:
        return bool(self._used)

    def join(self, member: K, *, front: bool = False) -> None:
        if member not in self._used:
            self._used[member] = 0
            self._used.move_to_end(member, last=not front)

    def leave(self, member: K) -> None:
        del self._used[member]
        self._spent.pop(member, None)

    def charge(self, member: K, work: int) -> None:
        self._used[member] += work
        if self._used[member] >= self._quantum:
            self._spent[member] = None

    def order(self) -> list[K]:
        """Members go to the back only now, and so behind those that have joined since they were served."""
        for member in self._spent:
            self._used[member] = 0
            self._used.move_to_end(member)
        self._spent.clear()
        return list(self._used)


class Line(NamedTuple):
    large: bool
    requests: list[ActiveRequest]


@dataclass(slots=True)
class _Standing:
    large: bool
    brief: bool  # Small, and done once its prompts have run. It holds its seat and slots for only a moment.
    served_at: int
    in_line: bool = False
    was_overdue: bool = False


class _Level:
    """One client's requests of one priority that have prompt work left."""

    def __init__(self, step_rows: int) -> None:
        self.sizes = Rotation[bool](step_rows / 2)
        self.lines = {False: Rotation[ActiveRequest](inf), True: Rotation[ActiveRequest](_LARGE_TURN * step_rows)}


class Policy:
    def __init__(self, step_rows: int) -> None:
        self.overdue: ActiveRequest | None = None  # Others may not take the cache room that it waits for.
        self._step_rows = step_rows
        self._step = 0
        self._standings: dict[ActiveRequest, _Standing] = {}
        self._clients = Rotation[str](step_rows / 2)
        self._levels: dict[str, dict[int, _Level]] = {}

    def add(self, active: ActiveRequest, work: int) -> None:
        """`work` is about what its prompts will cost, in rows."""
        large = work > self._step_rows
        self._standings[active] = _Standing(large, brief=active.scores_only and not large, served_at=self._step)
        self.update(active)

    def remove(self, active: ActiveRequest) -> None:
        self.update(active)
        del self._standings[active]

    def is_brief(self, active: ActiveRequest) -> bool:
        return self._standings[active].brief

    def update(self, active: ActiveRequest, *, preempted: bool = False) -> None:
        """Have the request in line exactly if it has prompt work. One that was preempted does not queue up again."""
        standing, client, priority = self._standings[active], active.request.client, active.request.priority
        if standing.in_line == (wanted := bool(active.waiting or active.prefilling)):
            return
        standing.in_line = wanted
        levels = self._levels.setdefault(client, {})
        level = levels.get(priority) or levels.setdefault(priority, _Level(self._step_rows))
        line = level.lines[standing.large]
        if wanted:
            standing.served_at = self._step
            line.join(active, front=preempted)
            level.sizes.join(standing.large)
            self._clients.join(client)
            return
        self.overdue = None if self.overdue is active else self.overdue
        line.leave(active)
        if not line:
            level.sizes.leave(standing.large)
        if not level.sizes:
            del levels[priority]
        if not levels:
            del self._levels[client]
            self._clients.leave(client)

    def lines(self) -> Iterator[Line]:
        """Begin a step, and give the order in which requests may use its budget."""
        self._step += 1
        if self.overdue is None and self._step % _PATIENCE_CHECK == 0:
            self._find_overdue()
        lines = [Line(False, [self.overdue])] if self.overdue else []
        for client in self._clients.order():
            for _, level in sorted(self._levels[client].items()):
                lines += [Line(large, level.lines[large].order()) for large in level.sizes.order()]
        return iter(lines)

    def served(self, active: ActiveRequest, prompt_work: int) -> None:
        standing = self._standings[active]
        standing.served_at = self._step
        self.overdue = None if self.overdue is active else self.overdue
        if standing.in_line:
            level = self._levels[active.request.client][active.request.priority]
            self._clients.charge(active.request.client, prompt_work)
            level.sizes.charge(standing.large, prompt_work)
            level.lines[standing.large].charge(active, prompt_work)

    def victim(
        self, seated: Collection[ActiveRequest], step: int, claimant: ActiveRequest | None = None
    ) -> Sequence | None:
        """The sequence to preempt for `claimant`, if it has the right to any; or else for lack of cache.

        It is the youngest of the client that has the most seats, in its worst priority and its largest request.
        """
        seats = Counter[str]()
        for active in seated:
            seats[active.request.client] += len(active.seated)
        choices = [active for active in seated if claimant is None or self._yields(active, claimant, seats)]
        choices.sort(key=lambda active: (seats[active.request.client], active.request.priority, len(active.seated)))
        for active in reversed(choices):
            for sequence in reversed(active.seated):
                if sequence.status is not Status.CLOSING and sequence.last_step != step:
                    return sequence
        return None

    def _yields(self, holder: ActiveRequest, claimant: ActiveRequest, seats: Counter[str]) -> bool:
        """Swaps only ever even out the seats or follow priority, so two requests never trade one back and forth."""
        standing, ours, theirs = self._standings[holder], claimant.request, holder.request
        if standing.was_overdue and len(holder.seated) == 1 and not self.is_brief(claimant):
            return False
        if ours.client == theirs.client and ours.priority != theirs.priority:
            return ours.priority < theirs.priority
        if ours.client == theirs.client:
            held, claimed = len(holder.seated), len(claimant.seated)
        else:
            held, claimed = seats[theirs.client], seats[ours.client]
        # A brief request may also borrow the last seat of a big one.
        big = standing.large or (len(theirs.sequences) > 1 and not standing.brief)
        return held > claimed + 1 or (claimed == 0 and big and self.is_brief(claimant))

    def _find_overdue(self) -> None:
        waited = (
            (standing.served_at, active)
            for active, standing in self._standings.items()
            if standing.in_line and len(active.seated) == len(active.prefilling)  # None of it is decoding.
        )
        since, active = min(waited, key=lambda entry: entry[0], default=(self._step, None))
        if active and self._step - since >= PATIENCE:
            self.overdue, self._standings[active].was_overdue = active, True
