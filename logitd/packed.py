"""Reading replies that were asked for with `logprobs_format: "base64"`."""

from typing import Any

import numpy as np
import pybase64


def unpack(reply: Any) -> Any:
    """Return parsed JSON, whole or in part, with each packed array turned into a writable NumPy array."""
    if isinstance(reply, list):
        return [unpack(value) for value in reply]
    if not isinstance(reply, dict):
        return reply
    if reply.keys() == {"dtype", "shape", "data"}:
        dtype = np.dtype(reply["dtype"]).newbyteorder("<")
        return np.frombuffer(pybase64.b64decode_as_bytearray(reply["data"]), dtype).reshape(reply["shape"])
    return {key: unpack(value) for key, value in reply.items()}
