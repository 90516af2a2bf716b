"""Matrices that AutoGPTQ and AutoAWQ have packed. Both are archived, so their output is kept in tests/data.

To write it again, install auto-gptq 0.7.1 and autoawq 0.2.7 with `--no-deps`, and run `python -m tests.support.packed`.
"""

import importlib.util
import sys
from pathlib import Path
from types import ModuleType

import numpy as np
import torch
from safetensors.torch import save_file

FILE = Path(__file__).parents[1] / "data" / "packed.safetensors"
WIDTH = 64  # Every matrix of a model that uses them is square.
# Bits, group size, whether the zero points vary, and whether the groups' columns are shuffled.
KINDS = {
    "awq": (4, 32, True, False),
    "gptq": (4, 32, True, False),
    "gptq-8": (8, 64, False, False),
    "gptq-8-zeros": (8, 32, True, False),
    "gptq-act-order": (4, 32, False, True),
}


def chosen(kind):
    """The matrix, its scales and zero points, and each column's group."""
    bits, size, varied, shuffled = KINDS[kind]
    draw = np.random.PCG64(0).random_raw
    codes, steps, zeros = (
        torch.from_numpy(draw((WIDTH, columns)) % end).float()
        for columns, end in ((WIDTH, 1 << bits), (WIDTH // size, 32), (WIDTH // size, 8))
    )
    scales, zeros = (steps + 32) / 2 ** (bits + 7), 2 ** (bits - 1) + (zeros - 4) * varied
    groups = torch.arange(WIDTH) * (37 if shuffled else 1) % WIDTH // size
    return (codes - zeros[:, groups]) * scales[:, groups], scales, zeros, groups.int()


def _import(package, module):
    """The packages' own start-up code needs an older transformers."""
    sys.modules.setdefault(package, shell := ModuleType(package))
    shell.__path__ = importlib.machinery.PathFinder.find_spec(package).submodule_search_locations
    return importlib.import_module(f"{package}.{module}")


def _packed(kind):
    (bits, size, *_), (matrix, scales, zeros, groups) = KINDS[kind], chosen(kind)
    linear = torch.nn.Linear(WIDTH, WIDTH, bias=False)
    linear.weight.data = matrix
    if kind == "awq":
        packer = _import("awq", "modules.linear.gemm").WQLinear_GEMM
        return packer.from_linear(linear, bits, size, scales=scales.T, zeros=zeros.T).state_dict()
    layer = _import("auto_gptq", "nn_modules.qlinear.qlinear_cuda").QuantLinear(bits, size, WIDTH, WIDTH, bias=True)
    layer.pack(linear, scales, zeros, groups)
    return layer.state_dict()


if __name__ == "__main__":
    save_file({f"{kind}/{name}": part.contiguous() for kind in KINDS for name, part in _packed(kind).items()}, FILE)
