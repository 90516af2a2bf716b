"""What the launch settings and the defaults need to know about the GPU."""

from typing import Any, NamedTuple

import torch

from logitd.errors import StartupError


class Card(NamedTuple):
    multiprocessors: int
    shared_bytes: int  # The most that one program may use.
    memory_bytes: int
    interpreted: bool = False


def describe(device: torch.device) -> Card:
    if device.type != "cuda":
        # Few multiprocessors, so that small inputs reach every tile shape under Triton's interpreter.
        return Card(multiprocessors=4, shared_bytes=227 << 10, memory_bytes=1 << 28, interpreted=True)
    properties: Any = torch.cuda.get_device_properties(device)
    if properties.major < 8:
        raise StartupError(f"{properties.name} is too old: logitd needs compute capability 8.0. Use --device cpu.")
    return Card(properties.multi_processor_count, properties.shared_memory_per_block_optin, properties.total_memory)
