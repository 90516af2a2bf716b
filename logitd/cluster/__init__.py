"""The Ray adapter. Nothing else in logitd imports Ray."""

from importlib.util import find_spec

from logitd.errors import StartupError

if find_spec("ray") is None:
    raise StartupError("Ray is not installed; install logitd with its `ray` extra")
