"""Finds the request that makes steps fail, so that only that one fails."""

from logitd.engine.scheduling.sequences import ActiveRequest, Sequence, Status

_TOKENS_TO_CLEAR = 2  # One after its tokens are computed again, and one from a decode row.


class Recovery:
    """After a failed step, each request that was in it runs alone until it has got past where it was.

    Even a request that was alone is tried again: the cause may have been a value that another left in the cache.
    """

    def __init__(self) -> None:
        self._suspects: dict[ActiveRequest, dict[Sequence, int]] = {}  # With the output length that clears each.

    @property
    def on_trial(self) -> ActiveRequest | None:
        """The only request that may run now, if there is one."""
        return next(iter(self._suspects), None)

    def blame(self, involved: list[Sequence]) -> ActiveRequest | None:
        """Take note of a failed step, and return the culprit if that is now known."""
        # A step of the last suspect can still be in flight when its caller leaves and the next trial begins.
        if (culprit := self.on_trial) and all(sequence.owner is culprit for sequence in involved):
            self._suspects.clear()
            return culprit
        for sequence in involved:
            if sequence.status is not Status.FINISHED:
                self._suspects.setdefault(sequence.owner, {})[sequence] = len(sequence.output) + _TOKENS_TO_CLEAR
        return None

    def acquit(self) -> ActiveRequest | None:
        """End the trial of a request that has passed it or is gone, and return that request."""
        if (suspect := self.on_trial) and all(
            sequence.status is Status.FINISHED or len(sequence.output) >= goal
            for sequence, goal in self._suspects[suspect].items()
        ):
            del self._suspects[suspect]
            return suspect
        return None

    def forget(self, active: ActiveRequest) -> None:
        self._suspects.pop(active, None)
