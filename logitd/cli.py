"""The command line. Its flags are the fields of the settings models, and nothing heavy loads before they are read."""

import argparse
import logging
import sys
from collections.abc import Sequence
from functools import partial
from typing import Any, Literal, NoReturn, get_args, get_origin

from pydantic.fields import FieldInfo

from logitd.batch.settings import ScoreSettings
from logitd.engine.config import EngineConfig
from logitd.errors import LogitdError, StartupError
from logitd.frontend.limits import Limits
from logitd.server.settings import ServerSettings
from logitd.settings import Settings, read_settings

_METAVARS = {int: "N", float: "X"}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"logitd: {message}; see `{self.prog} --help`\n")


def main(argv: Sequence[str] | None = None) -> int:
    arguments = vars(build_parser().parse_args(argv))
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("logitd").setLevel(logging.INFO)
    try:
        return _run(arguments)
    except LogitdError as error:
        print("logitd:", *str(error).splitlines(), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="logitd", description="An OpenAI-compatible LLM server for fast, exact logprobs.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, about, settings, usage in (
        ("serve", "serve a model over HTTP", ServerSettings, "[MODEL]"),
        ("score", "score a JSON Lines file of /v1/logprobs requests", ScoreSettings, "FILE"),
    ):
        command = commands.add_parser(
            name, help=about, description=about, prog=f"logitd {name}", usage=f"%(prog)s {usage} [flags]"
        )
        command.allow_abbrev = False
        if name == "serve":
            command.add_argument("given_model", nargs="?", metavar="MODEL", help="the same as --model")
        for title, model in ((name, settings), ("model and engine", EngineConfig), ("limits of a request", Limits)):
            group = command.add_argument_group(title)
            for field, info in model.model_fields.items():
                if field == "file":
                    command.add_argument(field, metavar="FILE", help=info.description)
                else:
                    group.add_argument(_flag(field), **_options(info))
    return parser


def _run(arguments: dict[str, Any]) -> int:
    if (model := arguments.get("given_model")) is not None and arguments.setdefault("model", model) != model:
        raise StartupError("MODEL and --model differ; give one of them")
    config, limits = _read(EngineConfig, arguments), _read(Limits, arguments)
    if arguments["command"] == "serve":
        settings = _read(ServerSettings, arguments)
        from logitd.server.run import serve

        return serve(settings, config, limits)
    score_settings = _read(ScoreSettings, arguments)
    from logitd.batch.run import score_file

    if not score_settings.ray_workers:
        return score_file(score_settings, config, limits)
    from logitd.cluster.data import score_on_ray

    return score_file(score_settings, config, limits, partial(score_on_ray, score_settings.ray_workers))


def _flag(field: str) -> str:
    return "--" + field.replace("_", "-")


def _options(info: FieldInfo) -> dict[str, Any]:
    """Values stay strings and omitted flags stay absent: the model converts, checks and fills in."""
    about, kind = info.description or "", info.annotation
    options: dict[str, Any] = {"default": argparse.SUPPRESS, "required": info.is_required()}
    kinds = (kind, *get_args(kind))
    if kind is bool:
        options["action"] = argparse.BooleanOptionalAction if info.default else "store_true"
    elif choices := [get_args(member) for member in kinds if get_origin(member) is Literal]:
        options["choices"] = choices[0]
    else:
        options["metavar"] = next((name for number, name in _METAVARS.items() if number in kinds), None)
    if get_origin(kind) is list:
        options["action"], about = "append", f"{about}; may be repeated"
    elif not info.is_required() and info.default is not None and info.default is not False:
        about = f"{about} (default: {'on' if info.default is True else info.default})"
    return {**options, "help": about.replace("%", "%%")}


def _read(model: type[Settings], arguments: dict[str, Any]) -> Settings:
    return read_settings(model, arguments, _flag, f"; see `logitd {arguments['command']} --help`")
