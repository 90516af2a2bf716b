"""Every tuned back end, in every type that this machine can run it in."""

import pytest
import torch

from logitd.engine.backends.quantization import FORMS
from logitd.engine.startup import tuned_backend
from tests.support.cuda import DEVICE, cuda_backend


def build(label):
    kind, name, *quantization = label.split("-")
    device, dtype = torch.device(DEVICE if kind == "cuda" else "cpu"), getattr(torch, name)
    backend = (cuda_backend if kind == "cuda" else tuned_backend)(device, dtype)
    backend.quantization = FORMS[quantization[0]] if quantization else None
    return backend


def slow(label):
    return pytest.param(label, marks=pytest.mark.slow)


LABELS = ["cpu-float32", "cpu-bfloat16", "cuda-float32", "cuda-float16", slow("cuda-bfloat16")]


@pytest.fixture(scope="session", params=LABELS)
def backend(request):
    return build(request.param)


@pytest.fixture(scope="session", params=[*LABELS, "cpu-bfloat16-int8", "cuda-float16-int8", slow("cuda-bfloat16-int8")])
def matrix_backend(request):
    """With every form of weights."""
    return build(request.param)


@pytest.fixture(scope="session", params=["cpu-float32", "cuda-float32"])
def head_backend(request):
    """The head's operations read float32 logits whatever the weights are."""
    return build(request.param)


@pytest.fixture(scope="session", params=["cpu-bfloat16", "cuda-float16", slow("cuda-bfloat16")])
def half_backend(request):
    """Low-bit weights are served only at 16 bits."""
    return build(request.param)
