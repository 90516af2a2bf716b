"""What the launch settings and the defaults need to know about the GPU."""

from typing import Any, NamedTuple

import torch

from logitd.errors import StartupError


class Card(NamedTuple):
    name: str
    capability: int  # As in sm_90.
    multiprocessors: int
    shared_bytes: int  # The most that one program may use.
    memory_bytes: int
    interpreted: bool = False

    @property
    def hopper_like(self) -> bool:
        """Its tensor cores read shared memory themselves, as on Hopper and the data centres' Blackwell."""
        return 90 <= self.capability < 120

    @property
    def roomy(self) -> bool:
        """It has a data-centre card's shared memory. The others have about 100 KiB."""
        return self.shared_bytes > 160 << 10


def describe(device: torch.device) -> Card:
    if device.type != "cuda":
        # Few multiprocessors, so that small inputs reach every tile shape under Triton's interpreter.
        return Card("interpreter", 90, 4, shared_bytes=227 << 10, memory_bytes=1 << 28, interpreted=True)
    found: Any = torch.cuda.get_device_properties(device)
    if found.major < 8:
        raise StartupError(f"{found.name} is too old: logitd needs compute capability 8.0. Use --device cpu.")
    sizes = found.multi_processor_count, found.shared_memory_per_block_optin, found.total_memory
    return Card(found.name, 10 * found.major + found.minor, *sizes)
