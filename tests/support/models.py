"""Tiny random models, and transformers as the reference for any model."""

import atexit
import json
import shutil
import tempfile
from functools import cache
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from logitd.engine.models.checkpoint import locate

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"

TINY = {
    "vocab_size": 49152,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 8192,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 2,
}


def tiny_model(model_type="llama", *, seed=0, within=None, **config) -> Path:
    """A folder with float32 random weights and SmolLM2's tokenizer. Equal arguments give the same folder.

    `within` is the config of a multimodal model, whose text this one is.
    """
    config = {"model_type": model_type, **TINY, **config}
    return _build(seed, json.dumps({**within, "text_config": config} if within else config, sort_keys=True))


def _auto_class(config):
    return AutoModelForImageTextToText if hasattr(config, "text_config") else AutoModelForCausalLM


def scratch_folder(name) -> Path:
    """It lasts as long as the process."""
    folder = Path(tempfile.mkdtemp(prefix=f"{name}-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


@cache
def _build(seed, config):
    config = AutoConfig.for_model(**json.loads(config))
    folder = scratch_folder(f"tiny-{config.model_type}")
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(seed)
        model = _auto_class(config).from_config(config)
        # Fresh norms are ones and fresh biases zeros, which would hide mistakes in both.
        saved = model.state_dict().keys()
        for parameter in (*model.parameters(), *(buffer for name, buffer in model.named_buffers() if name in saved)):
            parameter.add_(torch.randn_like(parameter) * 0.12)
        for name, parameter in model.named_parameters():
            if name.endswith(
                "A_log"
            ):  # As they start, delta layers forget within a token, which would hide lost states.
                parameter.uniform_(-6, 0)
    model.save_pretrained(folder)
    if config.get_text_config().vocab_size >= TINY["vocab_size"]:  # Smaller ones take only ids, and need no network.
        for name in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copyfile(locate_smol() / name, folder / name)
    return folder


def edited_model(model, edit) -> Path:
    """A copy, after `edit` has changed its dict of weights."""
    folder = shutil.copytree(model, scratch_folder("edited"), dirs_exist_ok=True)
    edit(weights := load_file(model / "model.safetensors"))
    save_file(weights, folder / "model.safetensors")
    return folder


@cache
def locate_smol() -> Path:
    return locate(SMOL, None, weights=True)


def real_text(model, length):
    """Python's own documentation: prose that every installation has."""
    from pydoc_data.topics import topics

    tokenizer = Tokenizer.from_file(str(locate(str(model), None, weights=False) / "tokenizer.json"))
    return tokenizer.encode(topics["execmodel"] + topics["objects"]).ids[:length]


@cache
def reference_model(model):
    auto = _auto_class(AutoConfig.from_pretrained(model))
    return auto.from_pretrained(model, dtype=torch.float32, attn_implementation="eager").eval()


@torch.no_grad()
def reference_logprobs(model, ids):
    """[len(ids), V] from one plain float32 forward pass: row i predicts the token after ids[i]."""
    return reference_model(str(model))(torch.tensor([ids])).logits[0].log_softmax(-1).numpy()
