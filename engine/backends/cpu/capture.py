"""A captured step replays only the back end's kernels. Any other work in it would run once, and then never again."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

# These make a view or reserve memory, and compute nothing.
_HARMLESS = frozenset({"__getitem__", "__iter__", "empty", "from_numpy", "unbind", "unflatten", "view"})


class OnlyViews(TorchFunctionMode):
    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result, name = function(*args, **kwargs or {}), function.__name__
        if name == "__setitem__" or (isinstance(result, Tensor) and name not in _HARMLESS):
            raise RuntimeError(
                f"torch's {name} cannot be part of a captured step; make it an operation of the back end"
            )
        return result
