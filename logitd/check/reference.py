"""The right values: transformers' own model code, in float32 on the CPU."""

import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, AutoConfig

from logitd.engine.backends.quantization import INT8, as_floats, in_form
from logitd.engine.models.families import MULTIMODAL
from logitd.engine.models.quantized.folder import FolderWeights


def load_reference(folder: Path) -> Any:
    """transformers needs other libraries for most quantised formats, so it is given their expanded values."""
    config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    classes = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING if config.model_type in MULTIMODAL else MODEL_FOR_CAUSAL_LM_MAPPING
    model_class: Any = classes[type(config)]
    options = {"config": config, "dtype": torch.float32, "attn_implementation": "eager"}
    formats = [vars(part).pop("quantization_config", None) for part in (config, config.get_text_config())]
    if not any(formats):
        return model_class.from_pretrained(folder, use_safetensors=True, **options).eval()
    weights = {name: as_floats(rows).float() for name, rows in FolderWeights(folder).items()}
    if config.model_type == "gpt_oss":
        _stack_experts(weights)
    return model_class.from_pretrained(None, state_dict=weights, **options).eval()


def _stack_experts(weights: dict[str, Tensor]) -> None:
    """To [experts, inputs, outputs], with gates and ups in turn."""
    stacks: defaultdict[tuple[str, str], dict[int, Tensor]] = defaultdict(dict)
    for name in list(weights):
        if found := re.fullmatch(r"(.*\.experts)\.(\d+)\.(gate|up|down)_proj\.weight", name):
            stacks[found[1], found[3]][int(found[2])] = weights.pop(name).t()

    def stacked(at: str, matrix: str) -> Tensor:
        return torch.stack([tensor for _, tensor in sorted(stacks.pop((at, matrix)).items())])

    for at in {at for at, _ in stacks}:
        weights[f"{at}.gate_up_proj"] = torch.stack([stacked(at, "gate"), stacked(at, "up")], -1).flatten(-2)
        weights[f"{at}.down_proj"] = stacked(at, "down")


@torch.no_grad()
def logprobs(model: Any, ids: list[int]) -> Tensor:
    """[len(ids) - 1, V]: row i predicts ids[i + 1]."""
    logits: Tensor = model(torch.tensor([ids[:-1]], device="cpu"), use_cache=False).logits[0]
    return logits.log_softmax(-1)


@torch.no_grad()
def round_in_place(model: Any, *, int8: bool) -> None:
    """Round each matrix and its inputs to bfloat16, or the matrix to int8. Sums stay float32."""

    def round_input(_: object, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...] | None:
        return (inputs[0].bfloat16().float(), *inputs[1:]) if inputs and inputs[0].is_floating_point() else None

    for module in model.modules():
        if any(parameter.ndim > 1 for parameter in module.parameters(recurse=False)):
            module.register_forward_pre_hook(round_input)
    for parameter in model.parameters():
        if parameter.ndim > 1:
            rows = parameter.flatten(0, -2)
            parameter.copy_((in_form(rows, INT8).values() if int8 else rows).bfloat16().view(parameter.shape))
