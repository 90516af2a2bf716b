"""The command line. Its flags are the fields of the settings models, and nothing heavy loads before they are read."""

import argparse
import logging
import os
import sys
from collections.abc import Sequence
from functools import partial
from typing import Any, Literal, NoReturn, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from logitd.batch.models.choice import ModelChoice
from logitd.batch.settings import ClassifySettings, CompareSettings, FileSettings, PerplexitySettings, ScoreSettings
from logitd.check.settings import CheckSettings
from logitd.engine.config import EngineConfig
from logitd.errors import LogitdError, StartupError
from logitd.frontend.limits import Limits
from logitd.server.settings import ServerSettings
from logitd.settings import Settings, read_settings

Arguments = dict[str, Any]

_METAVARS = {int: "N", float: "X"}
_FILE_COMMANDS: dict[str, tuple[type[FileSettings], str, str]] = {
    "classify": (ClassifySettings, "FILE", "give each row of a file the probability of each label"),
    "perplexity": (PerplexitySettings, "FILE...", "measure how well a model predicts documents of any length"),
    "score": (ScoreSettings, "FILE", "score every token of texts, completions or conversations, or a file of requests"),
    "compare": (CompareSettings, "A B FILE...", "measure how far model B's predictions are from model A's"),
}
_SIDES = ("a", "b")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"logitd: {message}; see `{self.prog} --help`\n")


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    if evaluates := words[:1] == ["eval"]:  # Among lm-eval's own flags, only its place tells MODEL from a value.
        words[1:2] = [word if word.startswith("-") else f"--model={word}" for word in words[1:2]]
    parser = build_parser()
    namespace, others = parser.parse_known_args(words) if evaluates else (parser.parse_args(words), [])
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("logitd").setLevel(logging.INFO)
    try:
        _join_torchrun(vars(namespace))
        if evaluates:
            return _evaluate(vars(namespace), others)
        return {"serve": _serve, "check": _check}.get(namespace.command, _process_file)(vars(namespace))
    except LogitdError as error:
        print("logitd:", *str(error).splitlines(), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="logitd", description="An OpenAI-compatible LLM server for fast, exact logprobs.")
    commands = parser.add_subparsers(dest="command", required=True)

    def add_command(name: str, usage: str, about: str) -> argparse.ArgumentParser:
        return commands.add_parser(
            name,
            help=about,
            description=about,
            prog=f"logitd {name}",
            usage=f"%(prog)s {usage} [flags]",
            allow_abbrev=False,
        )

    command = add_command("serve", "[MODEL]", "serve a model over HTTP")
    command.add_argument("given_model", nargs="?", metavar="MODEL", help="the same as --model")
    _add_flags(command, "serve", ServerSettings)
    _add_engine_flags(command)

    command = add_command("check", "MODEL", "test that a model is right on this device, and time it")
    command.add_argument("model", metavar="MODEL", help="a hub name or a folder")
    command.add_argument("--json", action="store_true", help="print the report as one JSON object")
    _add_flags(command, "check", CheckSettings)
    _add_flags(command, "model and engine", EngineConfig, "model")

    for name, (settings, usage, about) in _FILE_COMMANDS.items():
        command = add_command(name, usage, about)
        if compares := settings is CompareSettings:
            command.epilog = "--a-FLAG and --b-FLAG give an engine flag to one model, as in --b-quantization int8."
            for side in _SIDES:
                command.add_argument(
                    f"{side}_model", metavar=side.upper(), help="a hub name, a folder or a server's URL"
                )
                for field, info in EngineConfig.model_fields.items():
                    if field != "model":
                        hidden: Arguments = {**_options(info), "help": argparse.SUPPRESS}
                        command.add_argument(_flag(f"{side}_{field}"), **hidden)
        many = usage.endswith("...")
        about_files = settings.model_fields["files"].description
        command.add_argument("files", nargs="+" if many else 1, metavar="FILE", help=about_files)
        _add_flags(command, name, settings, "files")
        _add_engine_flags(command, *(["model"] if compares else []))

    command = add_command("eval", "MODEL --tasks TASK...", "run lm-eval's tasks in this process")
    command.epilog = "All other flags are those of `lm-eval run`, such as --num_fewshot, --limit and --output_path."
    _add_engine_flags(command)
    return parser


def _join_torchrun(arguments: Arguments) -> None:
    """If torchrun has started the processes of a split model, only the first returns from here."""
    split = any(name.endswith("tensor_parallel_size") and size != "1" for name, size in arguments.items())
    if split and "TORCHELASTIC_RUN_ID" in os.environ and os.environ["WORLD_SIZE"] != "1":
        from logitd.engine.parallel.follower import follow
        from logitd.engine.parallel.places import Torchrun

        Torchrun.offered = True
        if os.environ["RANK"] != "0":
            torchrun = Torchrun()
            follow(torchrun.join(), torchrun)


def _serve(arguments: Arguments) -> int:
    if (model := arguments["given_model"]) is not None and arguments.setdefault("model", model) != model:
        raise StartupError("MODEL and --model differ; give one of them")
    config, limits, settings = (
        _read(EngineConfig, arguments),
        _read(Limits, arguments),
        _read(ServerSettings, arguments),
    )
    from logitd.server.run import serve

    return serve(settings, config, limits)


def _check(arguments: Arguments) -> int:
    config, settings = _read(EngineConfig, arguments), _read(CheckSettings, arguments)
    from logitd.check.run import run_check

    return run_check(config, settings, as_json=arguments["json"])


def _evaluate(arguments: Arguments, harness_flags: list[str]) -> int:
    config, limits = _read(EngineConfig, arguments), _read(Limits, arguments)
    from logitd.evaluation.run import evaluate

    return evaluate(config, limits, harness_flags)


def _process_file(arguments: Arguments) -> int:
    settings = _read(_FILE_COMMANDS[arguments["command"]][0], arguments)
    if isinstance(settings, CompareSettings):
        choices = _pair(arguments, settings)
    else:
        choices = [_choice(arguments, settings, settings.url)]
    from logitd.batch.run import run_command

    if not (workers := getattr(settings, "ray_workers", None)):
        return run_command(settings, choices)
    if settings.url:
        raise StartupError("--url and --ray-workers are two places to score; give one of them")
    from logitd.cluster.data import score_on_ray

    return run_command(settings, choices, partial(score_on_ray, workers))


def _pair(arguments: Arguments, settings: CompareSettings) -> list[ModelChoice]:
    """--url stands for A. The flags that name no side go to the models that this process loads."""
    sides = []
    for side, url in zip(_SIDES, (settings.url, settings.b_url), strict=True):
        own = {name[2:]: value for name, value in arguments.items() if name.startswith(f"{side}_")}
        sides.append((own, own.pop("model") if own["model"].startswith(("http://", "https://")) else url))
    local = sum(not url for _, url in sides)
    shared = {"gpu_memory_utilization": 0.45} | arguments if local == 2 else arguments  # They may share a card.
    for_servers = {"command": "compare"} if local else shared  # Where no model here takes them, they are refused.
    return [_choice((for_servers if url else shared) | own, settings, url) for own, url in sides]


def _choice(arguments: Arguments, settings: FileSettings, url: str | None) -> ModelChoice:
    return ModelChoice(_read(EngineConfig, arguments), _read(Limits, arguments), url, settings.api_key)


def _add_engine_flags(command: argparse.ArgumentParser, *omitted: str) -> None:
    _add_flags(command, "model and engine", EngineConfig, *omitted)
    _add_flags(command, "limits of a request", Limits)


def _add_flags(command: argparse.ArgumentParser, title: str, model: type[BaseModel], *omitted: str) -> None:
    group = command.add_argument_group(title)
    for field, info in model.model_fields.items():
        if field not in omitted:
            group.add_argument(_flag(field), **_options(info))


def _flag(field: str) -> str:
    return "--" + field.replace("_", "-")


def _options(info: FieldInfo) -> dict[str, Any]:
    """Values stay strings and omitted flags stay absent: the model converts, checks and fills in.

    The flag of a list or a tuple may be repeated, and a tuple's also takes several values at once.
    """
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
    elif get_origin(kind) is tuple:
        options["action"], options["nargs"] = "extend", "+"
    elif not (info.is_required() or info.default_factory) and info.default is not None and info.default is not False:
        about = f"{about} (default: {'on' if info.default is True else info.default})"
    return {**options, "help": about.replace("%", "%%")}


def _read(model: type[Settings], arguments: Arguments) -> Settings:
    return read_settings(model, arguments, _flag, f"; see `logitd {arguments['command']} --help`")
