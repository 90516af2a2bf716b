"""Which device an engine runs on."""

import torch

from logitd.errors import StartupError

WRONG_KERNEL_ADVICE = "Try another Triton or torch release, or use --device cpu."


def choose_device(name: str) -> torch.device:
    """Call it on the caller's thread: a card without a number is that thread's current one, as a trainer set it."""
    if name == "cpu":
        return torch.device("cpu")
    cards = torch.cuda.device_count()  # It asks the driver, so it also counts cards that torch cannot use.
    if name == "auto" and not cards:
        return torch.device("cpu")
    index = None if name == "auto" else torch.device(name).index
    if (index or 0) >= cards:
        raise StartupError(f"torch finds no device {name}. Use --device cpu, or install torch's CUDA build.")
    try:
        current = torch.cuda.current_device()
    except RuntimeError as error:
        raise StartupError(
            f"There is a GPU, but torch's build for CUDA {torch.version.cuda} cannot use it ({brief(error)}). "
            "Update the driver, install a build of torch that suits it, or use --device cpu."
        ) from error
    return torch.device("cuda", current if index is None else index)


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{device} ({torch.cuda.get_device_name(device)})"
    return f"{device} ({torch.backends.cpu.get_cpu_capability()})"


def brief(error: Exception) -> str:
    """On one line. A compiler's reason comes last, and a driver's first."""
    text = " ".join(str(error).split())
    return f"{type(error).__name__}: {text if len(text) <= 300 else f'{text[:150]} ... {text[-150:]}'}"
