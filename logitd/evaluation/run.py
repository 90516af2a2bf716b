"""Runs lm-eval's own command line, with logitd as its back end."""

import json
import sys
from functools import lru_cache

from lm_eval import utils
from lm_eval.__main__ import cli_evaluate

from logitd.engine.config import EngineConfig
from logitd.errors import LogitdError, StartupError
from logitd.evaluation.harness import NAME, TOKENIZER_FILES
from logitd.frontend.limits import Limits

# lm-eval compiles a task's templates again for every example of every question, which can take as long as the scoring.
utils.env.from_string = lru_cache(256)(utils.env.from_string)


def evaluate(config: EngineConfig, limits: Limits, flags: list[str]) -> int:
    """The settings go through --model_args, so that lm-eval's report holds them, and users may add their own there."""
    settings = {"pretrained": config.model, **config.model_dump(exclude_unset=True, exclude={"model", "tokenizer"})}
    settings |= limits.model_dump(exclude_unset=True)
    if config.tokenizer:
        settings[TOKENIZER_FILES] = config.tokenizer
    own = ["--model", NAME, "--device", config.device, "--model_args", json.dumps(settings)]
    before, sys.argv = sys.argv, ["lm-eval", "run", *own, *flags]
    try:
        cli_evaluate()
    except LogitdError:
        raise
    except (ValueError, OSError) as error:  # Such as an unknown task, or a data set that is out of reach.
        raise StartupError(f"lm-eval: {error}") from error
    finally:
        sys.argv = before
    return 0
