"""Rollouts for TRL's `GRPOTrainer`, from this process or from a server. The sampler follows the trainer's weights."""

import json
import tempfile
import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import groupby
from pathlib import Path, PurePath
from typing import Any, NamedTuple, Protocol

import httpx
import torch
from safetensors.torch import save_file
from torch import Tensor

from logitd.engine.models.peft import base_weights_of, is_peft_model, tensors_of
from logitd.errors import InvalidRequestError, LogitdError, StartupError
from logitd.frontend.params import SamplingParams
from logitd.llm import LLM
from logitd.packed import unpack
from logitd.settings import keys_in_environment

ADAPTER_NAME = "trl"
_CARD_SHARE = 0.3  # The trainer needs the rest.
_CONNECTIONS = 256
_CONNECT_SECONDS = 30
_AUTOCAST_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


class _Sample(NamedTuple):
    token_ids: list[int]
    logprobs: list[float]


class _Sampler(Protocol):
    def update_weights(self, tensors: dict[str, Tensor], /, *, weight_version: int) -> None: ...
    def load_lora_adapter(self, name: str, model: Any, *, weight_version: int) -> None: ...
    def sample(self, prompts: Sequence[list[int]], params: Sequence[SamplingParams]) -> list[_Sample]: ...
    def sleep(self) -> None: ...
    def wake_up(self) -> None: ...
    def close(self) -> None: ...


class Rollouts:
    """Give this to `GRPOTrainer` as its `rollout_func`.

    Without a `url`, the trainer's checkpoint is loaded in this process, with `flags` as the keywords of `LLM`.
    With `sleep`, the sampler gives its memory back between rollouts.
    """

    def __init__(
        self, url: str | None = None, *, api_key: str | None = None, sleep: bool = False, **flags: Any
    ) -> None:
        if url and flags:
            raise StartupError(f"{min(flags)} is a flag of the server at {url}; give it there")
        self._sampler: _Sampler | None = _Remote(url, api_key) if url else None
        self._is_shared, self._sleeps, self._flags = bool(url), sleep, flags
        self._synced: tuple[Any, int] | None = None  # The trainer's state, which each run makes anew, and its step.

    def __call__(self, prompts: list[Any], trainer: Any) -> dict[str, Any]:
        prompt_ids, images = trainer._tokenize_prompts(prompts)
        _check(trainer, images)
        model, accelerator = trainer.accelerator.unwrap_model(trainer.model), trainer.accelerator
        dtype = _AUTOCAST_TYPES.get(accelerator.mixed_precision, model.dtype)  # Of the trainer's own passes.
        sampler = self._sampler = self._sampler or _Local(model, accelerator.device, dtype, self._flags)
        # All of a trainer's processes share a server, and only the first changes it.
        in_charge = accelerator.is_main_process or not self._is_shared
        if in_charge and self._sleeps:
            sampler.wake_up()
        if in_charge:
            self._follow(sampler, model, dtype, trainer.state)
        accelerator.wait_for_everyone()

        # TRL repeats each prompt once per sample. Its seed decides ours, so a run can be repeated.
        groups = [(ids, len(list(same))) for ids, same in groupby(prompt_ids)]
        fields: dict[str, Any] = _sampling_fields(trainer) | {"model": ADAPTER_NAME if is_peft_model(model) else None}
        seeds = torch.randint(2**62, [len(groups)]).tolist()
        params = [SamplingParams(**fields, n=n, seed=seed) for (_, n), seed in zip(groups, seeds, strict=True)]
        samples = sampler.sample([ids for ids, _ in groups], params)

        if self._sleeps:
            accelerator.wait_for_everyone()
        if in_charge and self._sleeps:
            sampler.sleep()
        completion_ids, logprobs = map(list, zip(*samples, strict=True))
        return {"prompt_ids": prompt_ids, "completion_ids": completion_ids, "logprobs": logprobs}

    def close(self) -> None:
        if self._sampler:
            self._sampler.close()

    def _follow(self, sampler: _Sampler, model: Any, dtype: torch.dtype, state: Any) -> None:
        if self._synced and self._synced[0] is state and self._synced[1] == state.global_step:
            return
        if is_peft_model(model):
            sampler.load_lora_adapter(ADAPTER_NAME, model, weight_version=state.global_step)
        else:
            sampler.update_weights(_weights_as_used(model, dtype), weight_version=state.global_step)
        self._synced = state, state.global_step


def _weights_as_used(model: Any, dtype: torch.dtype) -> dict[str, Tensor]:
    """Autocast rounds most of a small step off the matrices. A sampler that kept it would run ahead of the policy."""
    # A state dict holds a tied head twice, which safetensors refuses.
    distinct = {id(tensor): (name, tensor) for name, tensor in reversed(model.state_dict(keep_vars=True).items())}
    return {name: one.detach().to("cpu", dtype if one.ndim > 1 else one.dtype) for name, one in distinct.values()}


def _check(trainer: Any, images: object) -> None:
    stage = getattr(trainer.accelerator.state.deepspeed_plugin, "zero_stage", 0)
    for refused, reason in (
        (images, "logitd takes no images"),
        (trainer.use_vllm, "leave use_vllm off: logitd samples in its place"),
        (trainer.tools, "TRL would sample the turns after a tool call itself, without logprobs"),
        (trainer.is_fsdp_enabled or stage == 3, "weights that FSDP or ZeRO-3 has sharded cannot be sent"),
    ):
        if refused:
            raise InvalidRequestError(f"logitd.trl cannot serve this trainer: {reason}")


def _sampling_fields(trainer: Any) -> dict[str, Any]:
    settings = {
        name: getattr(trainer, name) for name in ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
    }
    ends = {"max_tokens": trainer.max_completion_length, "ignore_eos": True, "stop_token_ids": trainer.eos_token_ids}
    reported = {"logprobs": 0, "logprobs_mode": "processed_logprobs", "logprobs_format": "base64"}
    return settings | ends | (trainer.args.generation_kwargs or {}) | reported


class _Local(LLM):
    def __init__(self, model: Any, device: torch.device, dtype: torch.dtype, flags: dict[str, Any]) -> None:
        # With less precision than the trainer's, small steps would be rounded away. An adapter is kept apart.
        may_round = dtype == torch.float32 and (is_peft_model(model) or flags.get("quantization"))
        defaults: dict[str, Any] = {
            "model": model.name_or_path,
            "device": str(device),
            "dtype": "auto" if may_round else str(dtype).removeprefix("torch."),
            "gpu_memory_utilization": _CARD_SHARE,
        }
        super().__init__(**defaults | flags)
        self._rounds_like_trainer = dtype != torch.float32 and not flags.get("quantization")
        if is_peft_model(model) and "model" not in flags:
            # The trainer's base may be another revision, or changed in memory. A quantised one cannot be taken.
            with suppress(InvalidRequestError):
                self.update_weights(base_weights_of(model))

    def update_weights(self, weights: Any, **options: Any) -> None:
        with warnings.catch_warnings():
            if self._rounds_like_trainer:
                warnings.filterwarnings("ignore", ".*lost in rounding")
            super().update_weights(weights, **options | {"copy": False})  # The trainer waits for this call.

    def sample(self, prompts: Sequence[list[int]], params: Sequence[SamplingParams]) -> list[_Sample]:
        outputs = [output for result in self.generate(prompts, params, use_tqdm=False) for output in result.outputs]
        return [_Sample(one.token_ids, one.logprobs.logprobs.tolist() if one.logprobs else []) for one in outputs]


class _Remote:
    def __init__(self, url: str, api_key: str | None) -> None:
        key = api_key or next(iter(keys_in_environment()), "")
        self._http = httpx.Client(
            base_url=url.rstrip("/").removesuffix("/v1"),
            headers={"authorization": f"Bearer {key}"} if key else {},
            timeout=httpx.Timeout(None, connect=_CONNECT_SECONDS),
            limits=httpx.Limits(max_connections=None),
        )

    def update_weights(self, tensors: dict[str, Tensor], *, weight_version: int) -> None:
        self._upload("/update_weights", tensors, weight_version=weight_version)

    def load_lora_adapter(self, name: str, model: Any, *, weight_version: int) -> None:
        self._check_base(model.name_or_path)
        config, tensors = tensors_of(model)
        # The tensors name their modules, and a long list would not fit a URL.
        brief = json.dumps({option: value for option, value in config.items() if option != "target_modules"})
        fields = {"lora_name": name, "adapter_config": brief, "weight_version": weight_version}
        self._upload("/v1/load_lora_adapter", tensors, **fields)

    def sample(self, prompts: Sequence[list[int]], params: Sequence[SamplingParams]) -> list[_Sample]:
        def choices(ids: list[int], own: SamplingParams) -> Any:
            body = {"token_ids": ids, "sampling_params": own.model_dump(exclude_unset=True, exclude={"model"})}
            return self._send("POST", "/inference/v1/generate", json=body | {"model": own.model})["choices"]

        with ThreadPoolExecutor(_CONNECTIONS) as pool:
            found = [choice for group in pool.map(choices, prompts, params) for choice in group]
        if any(choice["finish_reason"] == "abort" for choice in found):
            raise LogitdError("the server was paused during a rollout, and aborted it")
        return [_Sample(choice["token_ids"], unpack(choice["logprobs"])["logprobs"].tolist()) for choice in found]

    def sleep(self) -> None:
        self._send("POST", "/sleep")

    def wake_up(self) -> None:
        self._send("POST", "/wake_up")

    def close(self) -> None:
        self._http.close()

    def _check_base(self, trained: str) -> None:
        """An adapter fits any base of the same widths. Only a name's last part counts, since folders differ."""
        bases = [entry for entry in self._send("GET", "/v1/models")["data"] if not entry["parent"]]
        names = {PurePath(entry[key]).name.casefold() for entry in bases for key in ("id", "root")}
        if PurePath(trained).name.casefold() not in names:
            raise LogitdError(
                f"the trainer's base is {trained}, and the server's is {bases[0]['root']}. "
                f"If those are the same model, start the server with --served-model-name {trained}"
            )

    def _upload(self, path: str, tensors: Any, **fields: Any) -> None:
        with tempfile.TemporaryDirectory() as folder:
            plain = {name.replace("_orig_mod.", ""): tensor.detach().contiguous() for name, tensor in tensors.items()}
            save_file(plain, file := Path(folder, "weights.safetensors"))
            with file.open("rb") as content:
                self._send("POST", path, params=fields, content=content)

    def _send(self, method: str, path: str, **request: Any) -> Any:
        address = self._http.base_url.copy_with(userinfo=b"")
        try:
            reply = self._http.request(method, path, **request)
        except httpx.HTTPError as error:
            raise LogitdError(f"no answer from {address}: {error}") from None
        if not reply.is_success:
            raise LogitdError(f"{address} answered {path} with status {reply.status_code}: {reply.text:.500}")
        return reply.json()
