"""The cores and memory that this process may use. Inside a container, psutil and torch report the host's."""

import math
from pathlib import Path

import psutil
import torch

CGROUP = Path("/sys/fs/cgroup")


def cores(cgroup: Path = CGROUP) -> int:
    """Workers spin while they wait, so more of them than the quota allows would get all of them throttled."""
    quota, period = _limit(cgroup / "cpu.max", "max 1")
    return math.ceil(min(torch.get_num_threads(), quota / period))


def free_memory(cgroup: Path = CGROUP, processes: int = 1) -> int:
    """For each of so many like processes."""
    [limit] = _limit(cgroup / "memory.max", "max")
    return int(
        min(psutil.virtual_memory().available / processes, limit / processes - psutil.Process().memory_info().rss)
    )


def _limit(path: Path, otherwise: str) -> list[float]:
    return [float(word) for word in (path.read_text() if path.exists() else otherwise).replace("max", "inf").split()]
