"""Hands kernels to the workers: at once, or as a recording of a whole step."""

from collections.abc import Callable
from contextlib import nullcontext
from itertools import groupby
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from logitd.engine.backends.cpu.operations import Operation, operation
from logitd.engine.backends.cpu.workers import Workers

# These make a view or reserve memory, and compute nothing.
_HARMLESS = frozenset({"__getitem__", "__iter__", "empty", "from_numpy", "unbind", "unflatten", "view"})


class Launcher:
    def __init__(self, cores: int) -> None:
        self.cores = cores
        self._workers = Workers(cores)
        self._recording: list[Operation | Callable[[], object]] | None = None
        self._has_captured = False
        self._ride: tuple[object, ...] = ()

    def issue(self, kernel: Callable[..., None], tasks: int, scratch: int, /, **arguments: Any) -> None:
        issued = operation(kernel, tasks, scratch, **arguments)
        if self._recording is None:
            self._workers.program([issued])()
        else:
            self._recording.append(issued)

    def interject(self, work: Callable[[], object]) -> None:
        """A recording is cut here, into one program for the kernels before and one for those after."""
        if self._recording is None:
            work()
        else:
            self._recording.append(work)

    def capture(self, step: Callable[[], object]) -> Callable[[], object]:
        self._recording = []
        try:
            with nullcontext() if self._has_captured else _OnlyViews():  # The check is slow, and all sizes are alike.
                step()
            self._has_captured = True
            pieces: list[Callable[[], object]] = []
            for are_kernels, run in groupby(self._recording, lambda entry: isinstance(entry, Operation)):
                entries: list[Any] = list(run)
                pieces += [self._workers.program(entries)] if are_kernels else entries
            return pieces[0] if len(pieces) == 1 else lambda: [piece() for piece in pieces]
        finally:
            self._recording = None

    def offer_ride(self, out: Tensor) -> None:
        """The last operation wrote `out` row by row. The next may read it in the same tasks: see `RIDES`."""
        self._ride = self._as_last_output(out)

    def may_ride(self, x: Tensor) -> bool:
        return bool(self._recording) and self._ride == self._as_last_output(x)

    def _as_last_output(self, tensor: Tensor) -> tuple[object, ...]:
        return (self._recording[-1], tensor.data_ptr(), tensor.shape, tensor.stride()) if self._recording else ()


class _OnlyViews(TorchFunctionMode):
    """A recording replays only kernels. Any other work in it would run once, and then never again."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result, name = function(*args, **kwargs or {}), function.__name__
        if name == "__setitem__" or (isinstance(result, Tensor) and name not in _HARMLESS):
            raise RuntimeError(
                f"torch's {name} cannot be part of a captured step; make it an operation of the back end"
            )
        return result
