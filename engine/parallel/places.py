"""Where the followers come from: this process starts them, or torchrun has."""

import os
import secrets
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress
from datetime import timedelta
from typing import ClassVar

import torch

from logitd.engine.parallel.collectives import dist
from logitd.engine.parallel.link import Link
from logitd.errors import StartupError

_JOIN_SECONDS = 600
_TOKEN_BYTES = 32


class Children:
    """Followers on this machine. They inherit their links and meet in a file, so only gloo or NCCL opens a port."""

    def __init__(self, size: int, device: torch.device) -> None:
        first = torch.cuda.current_device() if device.type == "cuda" else 0
        if device.type == "cuda" and first + size > torch.cuda.device_count():
            raise StartupError(
                f"--tensor-parallel-size {size} needs that many GPUs from cuda:{first} on, and torch finds "
                f"{torch.cuda.device_count()}. Lower it, or use several machines under torchrun."
            )
        if device.type == "cuda" and "WORLD_SIZE" not in os.environ:  # A trainer's NCCL would read this too.
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        self.devices = [f"cuda:{first + rank}" if device.type == "cuda" else "cpu" for rank in range(size)]
        self._folder = tempfile.TemporaryDirectory(prefix="logitd-")
        self.store_file = os.path.join(self._folder.name, "store")
        self.links: list[Link] = []
        self.processes: list[subprocess.Popen[bytes]] = []
        for _ in range(1, size):
            ours, theirs = socket.socketpair()
            self.links.append(Link(ours))
            self.processes.append(start_follower(theirs))

    def ending_of(self, rank: int) -> str:
        with suppress(subprocess.TimeoutExpired):
            status = self.processes[rank - 1].wait(1)
            return f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
        return "closed its connection"

    def end(self) -> None:
        for process in self.processes:
            process.kill()  # They hold nothing that needs saving, and may be stuck.
        for process in self.processes:
            process.wait()
        self._folder.cleanup()


def start_follower(link: socket.socket) -> subprocess.Popen[bytes]:
    command = [sys.executable, "-P", "-m", "logitd.engine.parallel.follower", str(link.fileno())]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    with link:  # In a session of its own, Ctrl-C does not reach it.
        return subprocess.Popen(
            command,
            env=env | {"HF_HUB_DISABLE_PROGRESS_BARS": "1"},
            pass_fds=[link.fileno()],
            stdin=subprocess.DEVNULL,
            stdout=2,  # NCCL logs there, and standard output may be the user's results.
            start_new_session=True,
        )


class Torchrun:
    """This process's place among those that torchrun has started."""

    # Only the command line sets this. Around `LLM`, torchrun's other processes are a trainer's.
    offered: ClassVar[bool] = False
    _taken: ClassVar[bool] = False

    def __init__(self) -> None:
        if Torchrun._taken:
            raise StartupError("torchrun's processes can hold only one split model. Serve the other, and give its URL.")
        Torchrun._taken = True
        self.local_rank, self.neighbours = int(os.environ["LOCAL_RANK"]), int(os.environ["LOCAL_WORLD_SIZE"])
        store, self.rank, self.size = next(dist.rendezvous("env://", timeout=timedelta(seconds=_JOIN_SECONDS)))
        self.store = dist.PrefixStore(f"logitd/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}", store)

    def accept(self, size: int) -> list[Link]:
        """Listen until every follower has shown the token that the store holds."""
        if size != self.size:
            raise StartupError(f"torchrun started {self.size} processes, so --tensor-parallel-size must be that.")
        links: dict[int, Link] = {}
        token, both = secrets.token_bytes(_TOKEN_BYTES), socket.has_dualstack_ipv6()
        with socket.create_server(
            ("", 0), family=socket.AF_INET6 if both else socket.AF_INET, dualstack_ipv6=both
        ) as s:
            self.store.set("leader", f"{s.getsockname()[1]} {token.hex()}")
            s.settimeout(_JOIN_SECONDS)
            while len(links) < size - 1:
                try:
                    caller, _ = s.accept()
                except TimeoutError:
                    raise StartupError(f"Only {len(links) + 1} of torchrun's {size} processes have joined.") from None
                caller.settimeout(5)
                with suppress(OSError), caller.makefile("rb") as reader:
                    if secrets.compare_digest(reader.read(_TOKEN_BYTES), token):
                        links[int.from_bytes(reader.read(4))] = Link(caller)
        return [links[rank] for rank in range(1, size)]

    def join(self) -> Link:
        try:
            port, token = self.store.get("leader").decode().split()
            leader = socket.create_connection((os.environ["MASTER_ADDR"], int(port)), _JOIN_SECONDS)
            leader.sendall(bytes.fromhex(token) + self.rank.to_bytes(4))
        except (OSError, dist.DistError) as error:
            raise StartupError(f"Process {self.rank} cannot reach process 0: {error}") from error
        return Link(leader)
