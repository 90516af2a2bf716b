"""Every tuned back end, in every type that this machine can run it in."""

import pytest
import torch

from tests.support.cuda import DEVICE, DTYPES, cuda_backend

CPU_KINDS = [f"{kind}-{name}" for kind in ["cpu", "portable"] for name in ["float32", "float16", "bfloat16"]]


def build(label):
    kind, name = label.split("-")
    dtype = getattr(torch, name)
    if kind == "cuda":
        return cuda_backend(torch.device(DEVICE), dtype)
    from logitd.engine.backends.cpu.backend import CpuBackend

    return CpuBackend(torch.device("cpu"), dtype, portable=kind == "portable")


@pytest.fixture(scope="session", params=CPU_KINDS + [f"cuda-{name}" for name in DTYPES])
def backend(request):
    return build(request.param)


@pytest.fixture(scope="session", params=["cpu-float32", "cuda-float32"])
def head_backend(request):
    """The head's operations read float32 logits whatever the weights are."""
    return build(request.param)
