"""`logitd eval`. Nothing else in logitd imports lm-eval."""

from importlib.util import find_spec

from logitd.errors import StartupError

if find_spec("lm_eval") is None:
    raise StartupError("lm-eval is not installed; install logitd with its `eval` extra")
