"""Moves columns and rows between the devices, with NCCL or gloo. No float is summed here across processes."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed
from torch import Tensor

from logitd.engine.models.group import Group

dist: Any = torch.distributed  # What it has depends on the build, so it publishes no types.

# After one of these in a call that is no step, the processes go on, and the caller undoes what the others did.
NO_ROOM = (MemoryError, OSError, torch.OutOfMemoryError)

_START_TIMEOUT = timedelta(minutes=30)  # One process may load or compile for much longer than another.
_GRACE_SECONDS = 5  # So that the leader, which knows whom to blame, gives up before gloo does.


class DeviceGroup(Group, ABC):
    """It is made without torch's default process group, which may be a trainer's."""

    _devices: Any = None

    def gather(self, own: Tensor, out: Tensor, *, accumulate: bool = False) -> None:
        rows, width = own.shape
        parts = own.new_empty(self.size * rows, width)
        self._complete(lambda: self._devices._allgather_base(parts, own, self._gathering))
        beside = parts.view(self.size, rows, width).transpose(0, 1)
        if out.shape[1] == self.size * width:
            out = out.view(beside.shape)
        else:
            beside = beside.flatten(1)[:, : out.shape[1]]
        (out.add_ if accumulate else out.copy_)(beside)

    def choose(self, rows: Tensor, ranks: Tensor) -> None:
        bits = rows.view(torch.int32).mul_((ranks == self.rank)[:, None])  # Adding zeros to these changes none.
        self._complete(lambda: self._devices.allreduce([bits], self._reducing))

    def _connect(self, store: object, device: torch.device, *, loopback: bool) -> None:
        self._gathering, self._reducing = dist.distributed_c10d.AllgatherOptions(), dist.AllreduceOptions()
        if device.type == "cuda":
            options = dist.ProcessGroupNCCL.Options()
            options._timeout = _START_TIMEOUT
            self._devices = dist.ProcessGroupNCCL(store, self.rank, self.size, options)
        elif loopback:
            options = dist.ProcessGroupGloo._Options()
            options._timeout = _START_TIMEOUT
            options._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
            self._devices = dist.ProcessGroupGloo(store, self.rank, self.size, options)
        else:
            self._devices = dist.ProcessGroupGloo(store, self.rank, self.size, _START_TIMEOUT)

    def _wait_at_most(self, seconds: float) -> None:
        """Nothing else wakes gloo when a process on another machine stands still."""
        self._gathering.timeout = self._reducing.timeout = timedelta(seconds=seconds + _GRACE_SECONDS)

    def _complete(self, begin: Callable[[], Any]) -> None:
        """On a card this waits for nothing: it only orders the streams."""
        try:
            begin().wait()
        except RuntimeError as error:
            raise self._lost(error) from error

    @abstractmethod
    def _lost(self, error: Exception) -> Exception:
        """What to raise when the others cannot be reached."""
