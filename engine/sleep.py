"""Which of the engine's memory is given back, and whether it can serve."""

from collections.abc import Collection
from typing import Literal, NamedTuple

import torch

from logitd.engine.runner import Runner
from logitd.errors import UnavailableError

Tag = Literal["weights", "kv_cache"]
TAGS: tuple[Tag, ...] = ("weights", "kv_cache")


class SleepState(NamedTuple):
    asleep: frozenset[Tag] = frozenset()
    weights_lost: bool = False  # Until a full update.

    @property
    def refusal(self) -> UnavailableError | None:
        """Why no request can run, if none can."""
        if self.asleep:
            return UnavailableError(f"the model is asleep; wake up its {' and '.join(sorted(self.asleep))}", "asleep")
        if self.weights_lost:
            return UnavailableError("sleep at level 2 has discarded the weights; send a full update", "no_weights")
        return None


class Sleep:
    def __init__(self, served: Runner, draft: Runner | None) -> None:
        self.state = SleepState()
        self._served, self._runners = served, [served, draft] if draft else [served]

    def begin(self, *, keep_weights: bool) -> None:
        """No step may be in flight."""
        lost = self.state.weights_lost or not keep_weights
        self.state = self.state._replace(asleep=frozenset(TAGS))
        try:
            for runner in reversed(self._runners):  # Only the last may lose its weights: no update brings a draft's.
                runner.release_cache()
                runner.release_weights(keep=runner is not self._served or not lost)
        except (OSError, MemoryError) as error:
            self.end(TAGS)
            raise UnavailableError(f"there is no room to keep the weights, so the model stays awake: {error}") from None
        self.state = self.state._replace(weights_lost=lost)

    def end(self, tags: Collection[Tag]) -> None:
        """What is awake already stays as it is."""
        try:
            for tag in (tag for tag in TAGS if tag in tags and tag in self.state.asleep):
                for runner in self._runners:
                    regain = runner.regain_weights if tag == "weights" else runner.regain_cache
                    regain()
                self.state = self.state._replace(asleep=self.state.asleep - {tag})
        except (MemoryError, torch.OutOfMemoryError):
            raise UnavailableError("the device has too little free memory to wake the model up", "asleep") from None

    def note_update(self) -> None:
        self.state = self.state._replace(weights_lost=False)
