"""Compiles functions with numba, through a disk cache that cannot mix them up and that need not exist.

numba keeps all variants of a function under one name, and numbers their files without a lock: two processes can
claim one number, and a later one then runs the wrong code. Here each variant has a name of its own, so whoever
writes a file writes the same kernel.
"""

import logging
import os
from collections.abc import Callable
from functools import cache
from hashlib import blake2b
from pathlib import Path
from types import FunctionType
from typing import Any

import llvmlite
import numba
from numba.core.registry import cpu_target

logger = logging.getLogger(__name__)

TARGET: tuple[str, str, str] = cpu_target.target_context.codegen().magic_tuple()  # System, processor and features.


class Compiler:
    def __init__(self, folder: Path) -> None:
        """`folder` holds all source that the functions use. Make this on import: an upgrade may change it later."""
        self._source = blake2b(b"".join(map(Path.read_bytes, sorted(folder.glob("*.py"))))).hexdigest()

    def njit(self, signature: Any, **options: Any) -> Callable[[Callable[..., Any]], Any]:
        return lambda function: self._compile(numba.njit, function, signature, options)

    def cfunc(self, signature: Any, **options: Any) -> Callable[[Callable[..., Any]], Any]:
        return lambda function: self._compile(numba.cfunc, function, signature, options)

    def _compile(self, decorator: Any, function: Callable[..., Any], signature: Any, options: dict[str, Any]) -> Any:
        variant = (
            self._source,
            decorator.__name__,
            signature,
            options,
            TARGET,
            numba.__version__,
            llvmlite.__version__,
        )
        # A copy, because another thread may be naming another variant. It takes no closure, which no name would cover.
        named = FunctionType(function.__code__, function.__globals__, argdefs=function.__defaults__)
        named.__qualname__ = f"{function.__name__}_{blake2b(repr(variant).encode(), digest_size=16).hexdigest()}"
        # Without a home, numba would take "~" for a folder in the working directory, which others may share.
        if numba.config.CACHE_DIR or os.path.isabs(os.path.expanduser("~")):
            try:
                return decorator(signature, cache=True, **options)(named)
            except Exception:  # No folder, a full disk or a damaged file. A fault of the function's recurs below.
                logger.debug("no cache for %s", named.__qualname__, exc_info=True)
        compiled = decorator(signature, **options)(named)
        _warn_once()
        return compiled


@cache
def _warn_once() -> None:
    logger.warning("compiled kernels cannot be cached, so each start is slow; set NUMBA_CACHE_DIR to a folder of yours")
