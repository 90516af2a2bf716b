"""Messages between the leader and one follower. They are pickles, so both ends must trust each other."""

import io
import os
import pickle
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

import torch
from torch import Tensor

from logitd.engine.backends.quantization import FORMS, Form


class Link:
    """Any thread may send, and one may receive."""

    def __init__(self, connected: socket.socket) -> None:
        connected.settimeout(None)
        if connected.family != socket.AF_UNIX:
            connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._socket, self._connection = connected, Connection(os.dup(connected.fileno()))
        self._sending = threading.Lock()

    def send(self, data: bytes) -> None:
        with self._sending:
            self._connection.send_bytes(data)

    def receive(self, resolve: Callable[[Any], object] = lambda reference: reference) -> Any:
        """`resolve` undoes the sender's `refer`."""

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, stand_in: Any) -> object:
                match stand_in:
                    case "tensor", dtype, shape, data:
                        return torch.from_numpy(data).view(dtype).view(shape)
                    case "form", name:
                        return FORMS[name]
                return resolve(stand_in)

        return Unpickler(io.BytesIO(self._connection.recv_bytes())).load()

    def close(self) -> None:
        """This also wakes the threads that wait on it, at both ends."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()


def encode(message: object, refer: Callable[[object], object] = lambda _: None) -> bytes:
    """`refer` gives what to send in place of an object, or None to send the object."""

    class Pickler(pickle.Pickler):
        def persistent_id(self, value: object) -> object:
            if isinstance(value, Tensor):  # torch would send all that a view is part of, and name its device.
                flat = value.detach().cpu().flatten().clone(memory_format=torch.contiguous_format)
                return "tensor", value.dtype, tuple(value.shape), flat.view(torch.uint8).numpy()
            return ("form", value.name) if isinstance(value, Form) else refer(value)

    Pickler(data := io.BytesIO(), protocol=4).dump(message)
    return data.getvalue()
