"""The settings that `logitd serve`, `logitd score` and `LLM` share. A field's description is its help text."""

from collections.abc import Mapping
from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

LogprobsMode = Literal["raw_logprobs", "processed_logprobs", "raw_logits", "processed_logits"]


def _check_pair(module: str) -> str:
    if not all(module.partition("=")):
        raise ValueError("each must be NAME=PATH")
    return module


def _as_pairs(modules: object) -> object:
    return [f"{name}={path}" for name, path in modules.items()] if isinstance(modules, Mapping) else modules


class EngineConfig(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    model: str = Field("HuggingFaceTB/SmolLM2-360M-Instruct", description="a hub name or a folder")
    revision: str | None = Field(None, description="the hub branch, tag or commit")
    load_format: Literal["auto", "dummy"] = Field("auto", description="dummy draws random weights, for benchmarks")
    device: str = Field("auto", pattern=r"^(auto|cpu|cuda(:\d+)?)$", description="auto, cpu, cuda or cuda:N")
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = Field(
        "auto", description="the weights' type; auto keeps the checkpoint's, float32 is reference precision"
    )
    quantization: Literal["int8"] | None = Field(None, description="convert the weights at load; it costs accuracy")
    tensor_parallel_size: int = Field(1, ge=1, description="split the model over N devices; results stay the same")
    tensor_parallel_timeout: float = Field(
        120, ge=2, le=1e6, description="seconds that one of those may be silent, or a step may take, before all stop"
    )

    lora_modules: Annotated[tuple[Annotated[str, AfterValidator(_check_pair)], ...], BeforeValidator(_as_pairs)] = (
        Field((), description="LoRA adapters to serve, each as NAME=PATH")
    )

    max_model_len: int | None = Field(None, ge=1, description="the longest context; by default the model's")
    max_num_seqs: int | None = Field(None, ge=1, description="sequences that run at once")
    max_num_batched_tokens: int | None = Field(None, ge=1, description="the token budget of one step")
    kv_cache_tokens: int | None = Field(None, ge=1, description="the cache's size; by default from free memory")
    gpu_memory_utilization: float = Field(0.9, gt=0, le=1, description="the share of the GPU's memory to use")
    enable_prefix_caching: bool = Field(True, description="keep keys, values and scores for later requests")
    speculative_model: str = Field(
        "ngram",
        description="a small model that guesses tokens, ngram to guess from repeats, or none; replies stay the same",
    )

    enable_logprob: bool = Field(True, description="off refuses every request for logprobs")
    max_logprobs: int = Field(-1, ge=-1, description="the ceiling on all three counts; -1 is the vocabulary size")
    logprobs_mode: LogprobsMode = Field("raw_logprobs", description="the default for the request field")
    return_sampling_mask: bool = Field(
        False, description="the default for the request field, where a mask can be given"
    )
    enable_return_routed_experts: bool = Field(False, description="the default for the field return_routed_experts")

    tokenizer: str | None = Field(None, description="a hub name or a folder, for a checkpoint saved without one")
    chat_template: str | None = Field(None, description="a Jinja file, or the template itself")
    trust_special_tokens: bool = Field(False, description="parse special tokens typed inside chat messages")
    generation_config: Literal["off", "auto"] = Field(
        "off", description="auto takes omitted sampling values from the model's generation_config.json"
    )
