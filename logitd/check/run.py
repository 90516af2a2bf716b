"""Loads the model as `logitd serve` would, runs each check, and prints the report."""

import logging
import platform
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from pydoc_data.topics import topics
from tempfile import TemporaryDirectory

import torch

from logitd.check import accuracy
from logitd.check.ceilings import Ceilings, measure_ceilings
from logitd.check.findings import Finding, Report
from logitd.check.first_layers import layers_to_compare, write_first_layers
from logitd.check.same_bits import NEW_TOKENS, check_same_bits
from logitd.check.settings import CheckSettings
from logitd.check.speed import check_speed
from logitd.engine.config import EngineConfig
from logitd.engine.devices import brief, choose_device, device_name
from logitd.engine.models.checkpoint import locate
from logitd.engine.models.families import describe
from logitd.engine.models.loading import read_config, weight_dtype
from logitd.engine.origin import find_origin
from logitd.engine.parallel.places import Torchrun
from logitd.errors import LogitdError, StartupError
from logitd.llm import LLM

logger = logging.getLogger(__name__)

_TOKENS = 1200  # Several attention spans, and more than the largest captured step.


def run_check(config: EngineConfig, settings: CheckSettings, *, as_json: bool) -> int:
    if config.load_format == "dummy":
        raise StartupError("Random weights cannot be compared with transformers. Leave out --load-format dummy.")
    if not config.enable_logprob or config.max_logprobs >= 0 or config.logprobs_mode != "raw_logprobs":
        raise StartupError("The check reads raw logprobs. Leave out the flags that limit or change them.")
    check = _Check(config, settings)
    with _noting_warnings(check.report.warnings):
        check.run()
    print(check.report.to_json() if as_json else check.report)
    return 0 if check.report.passed else 1


class _Check:
    def __init__(self, config: EngineConfig, settings: CheckSettings) -> None:
        self._config, self._settings = config, settings
        self._device = choose_device(config.device)
        self._folder = locate(config.model, config.revision, weights=True)
        if (base := find_origin(config).settings.model) != config.model:
            raise StartupError(f"{config.model} is an adapter. Check its base, {base}.")
        self._model_config = read_config(self._folder, config.model)
        self._spec = describe(self._model_config, config.model)
        self._dtype = weight_dtype(config, self._model_config)
        about = {"model": config.model, "architecture": self._model_config.model_type}
        about |= {"device": device_name(self._device), "dtype": str(self._dtype).removeprefix("torch.")}
        flags = config.model_dump(exclude_defaults=True, exclude={"model", "dtype"})
        self.report = Report({**about, **flags, "releases": ", ".join(_releases())})

    def run(self) -> None:
        served, total = None, len(self._spec.layers)
        with self._stage("timing the device"):
            size = 4096 if self._device.type == "cuda" else 2048
            cards = self._config.tensor_parallel_size if self._device.type == "cuda" else 1
            ceilings = Ceilings(*(cards * each for each in measure_ceilings(self._device, self._dtype, size)))
            text = f"{ceilings.bytes_per_second / 1e9:,.0f} GB/s and {ceilings.flops / 1e12:,.2f} TFLOP/s with torch"
            self.report.findings.append(Finding("ceilings", None, text, ceilings._asdict()))
        with self._stage("serving the model"), self._load(self._folder) as llm:
            self.report.about["fingerprint"] = llm._engine.weights.fingerprint
            longest = llm._engine.max_model_len
            ids = _text_ids(llm, min(_TOKENS, longest - NEW_TOKENS))
            served = accuracy.score(llm, ids)
            self.report.findings += check_same_bits(llm, ids)
            if self.report.passed:
                self.report.findings += check_speed(llm, self._spec, self._weight_bytes(), longest, ceilings)
        if served is None:
            return
        with self._stage("comparing with transformers"), TemporaryDirectory() as scratch:
            layers, folder = layers_to_compare(self._spec, self._model_config, self._settings.layers), self._folder
            self.report.about["layers compared"] = f"{layers} of {total}"
            if layers < total:
                folder = Path(scratch)
                write_first_layers(self._folder, self._spec, self._model_config, layers, folder)
                # An adapter would not fit the cut model, and torchrun's processes have ended with the whole one.
                left_out = ["lora_modules", "tensor_parallel_size"] if Torchrun.offered else ["lora_modules"]
                with self._load(folder, *left_out) as llm:
                    served = accuracy.score(llm, ids)
            finding = accuracy.judge(served, folder, ids, dtype=self._dtype, int8=bool(self._config.quantization))
            self.report.findings.insert(0, finding)

    def _load(self, folder: Path, *left_out: str) -> LLM:
        return LLM(folder, **self._config.model_dump(exclude_defaults=True, exclude={"model", "revision", *left_out}))

    def _weight_bytes(self) -> float:
        if self._config.quantization:
            return 1
        if self._dtype != torch.float32 and getattr(self._model_config, "quantization_config", None):
            return sum(path.stat().st_size for path in self._folder.glob("*.safetensors")) / self._spec.weight_count
        return self._dtype.itemsize

    @contextmanager
    def _stage(self, name: str) -> Iterator[None]:
        """Whatever goes wrong belongs in the report, which is what a user sends in."""
        logger.info("Check: %s", name)
        try:
            yield
        except Exception as error:
            if not isinstance(error, LogitdError):
                logger.exception("The check failed while %s", name)
            reason = str(error) if isinstance(error, LogitdError) else brief(error)
            self.report.findings.append(Finding(name, False, reason))


def _text_ids(llm: LLM, length: int) -> list[int]:
    """Python's own documentation, which is prose that every installation has."""
    if length < 2:
        raise StartupError(f"The check needs a context of at least {NEW_TOKENS + 2} tokens.")
    return llm.tokenizer.encode(topics["execmodel"] + topics["objects"])[:length]


def _releases() -> Iterator[str]:
    yield f"Python {platform.python_version()}"
    for name in ("logitd", "torch", "triton", "transformers", "numba"):
        with suppress(PackageNotFoundError):
            yield f"{name} {version(name)}"


@contextmanager
def _noting_warnings(messages: list[str]) -> Iterator[None]:
    class Noter(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            if record.levelno == logging.WARNING and record.getMessage() not in messages:
                messages.append(record.getMessage())

    logging.getLogger("logitd").addHandler(noter := Noter())
    try:
        yield
    finally:
        logging.getLogger("logitd").removeHandler(noter)
