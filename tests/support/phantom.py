"""A card that does no work, so that the CUDA back end's on-card branch runs without one.

Kernels are never launched, graphs replay nothing, and every result is zero. All else is the real code.
"""

from collections import Counter
from contextlib import ExitStack, contextmanager, nullcontext
from types import SimpleNamespace
from unittest.mock import patch

import torch
from triton.runtime.jit import KernelInterface

from logitd.engine.backends.cuda import backend as cuda_backend
from logitd.engine.backends.cuda.card import Card

H100 = Card("phantom", 90, 132, 227 << 10, 80 << 30)


class Phantom:
    """`tensors` is the device that stands in for the card's memory: "cpu", or "meta" if it should hold no values."""

    def __init__(self, tensors):
        self.tensors = torch.device(tensors)
        self.counts = Counter()  # Of uploads, downloads, kernel launches, recordings and replays.
        self.while_recording = nullcontext  # Gives the context that a graph is recorded in.

    def backend(self, _, dtype):
        """For `Engine`."""
        return _Backend(self, dtype)

    @contextmanager
    def installed(self):
        cuda = {
            "CUDAGraph": lambda: _Graph(self),
            "Stream": object,
            "stream": nullcontext,
            "current_stream": lambda: SimpleNamespace(record_event=lambda: SimpleNamespace(synchronize=lambda: None)),
            "mem_get_info": lambda: (H100.memory_bytes, H100.memory_bytes),
            **dict.fromkeys(("empty_cache", "reset_peak_memory_stats", "memory_reserved", "max_memory_reserved"), int),
        }

        def launcher(kernel, grid):
            return lambda *_, **__: self.counts.update(["launches"])

        with (
            patch.multiple(torch.cuda, **cuda),
            patch.object(KernelInterface, "__getitem__", launcher),
            patch.multiple(cuda_backend, describe=lambda _: H100, check_kernels=_nothing, check_operation=_nothing),
        ):
            yield self


def _nothing(*_, **__):
    pass


class _Graph:
    def __init__(self, phantom):
        self._phantom, self._recording = phantom, ExitStack()

    def capture_begin(self, pool, capture_error_mode):
        self._recording.enter_context(self._phantom.while_recording())

    def capture_end(self):
        self._recording.close()
        self._phantom.counts["recordings"] += 1

    def pool(self):
        return self

    def replay(self):
        self._phantom.counts["replays"] += 1


class _Backend(cuda_backend.CudaBackend):
    def __init__(self, phantom, dtype):
        super().__init__(phantom.tensors, dtype)
        self._counts = phantom.counts

    def sample(self, *arguments):
        return tuple(result.zero_() for result in super().sample(*arguments))

    def summarize(self, *arguments, **options):
        summary = super().summarize(*arguments, **options)
        return summary._make(result.zero_() for result in summary)

    def upload(self, array):
        self._counts["uploads"] += 1
        return super().upload(array)

    def download(self, tensor):
        self._counts["downloads"] += 1
        return super().download(torch.zeros_like(tensor, device="cpu") if tensor.is_meta else tensor)

    def _pinned(self, like):
        return torch.empty_like(like, device="cpu", memory_format=torch.contiguous_format)
