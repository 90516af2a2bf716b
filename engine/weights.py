"""The weights that are being served, and their replacement."""

from collections.abc import Mapping
from contextlib import suppress
from hashlib import blake2b
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from logitd.engine.backends.base import ARITHMETIC_VERSION
from logitd.engine.backends.quantization import Rows
from logitd.engine.key_offsets import measure_key_offsets
from logitd.engine.models.loading import stage_update
from logitd.engine.models.weight_record import WeightRecord
from logitd.engine.runner import Runner
from logitd.engine.updates import WeightsId

WeightSource = str | Path | Mapping[str, Tensor]


class WeightChange(NamedTuple):
    weights: WeightsId
    rounded_away: float  # The share of the change that the served type could not hold, from 0 to 1.

    @property
    def warning(self) -> str | None:
        if self.rounded_away < 0.5:
            return None
        return (
            f"{self.rounded_away:.0%} of this update was lost in rounding, so the model does not follow "
            "its trainer. Serve with --dtype float32."
        )


class ServedWeights:
    def __init__(self, runner: Runner, record: WeightRecord, config_file: bytes) -> None:
        """The runner's model holds the weights of `record`."""
        release = "source"
        with suppress(PackageNotFoundError):
            release = version("logitd")
        self._runner = runner
        self._setting = (release, ARITHMETIC_VERSION, config_file, runner.backend.arithmetic, runner.model.arithmetic)
        self._adopt(record, 0)

    def stage(self, source: WeightSource, *, subset: bool, copy: bool) -> tuple[dict[str, Rows], WeightRecord]:
        """Read and check new weights. Unlike the rest, this may run on any thread."""
        return stage_update(self._runner.model, source, self._runner.backend.dtype, subset=subset, copy=copy)

    def replace(self, tensors: dict[str, Rows], record: WeightRecord, number: int | None = None) -> WeightChange:
        rounded_away = record.rounded_away(self._record, self._runner.backend.as_served)
        self._runner.model.parameters.load(tensors)
        self._adopt(record.with_rest_of(self._record), self.id.version + 1 if number is None else number)
        return WeightChange(self.id, rounded_away)

    def _adopt(self, record: WeightRecord, number: int) -> None:
        runner, self._record = self._runner, record
        measure_key_offsets(runner.model, runner.layers, runner.backend)
        decisive = repr((self._setting, record.digest)).encode()
        self.id = WeightsId(number, blake2b(decisive, digest_size=16).hexdigest())
