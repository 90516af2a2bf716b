"""LoRA adapters made by PEFT, which is also the reference for their values."""

import copy
import warnings

import torch
from peft import LoraConfig, get_peft_model

from tests.support.models import reference_model, scratch_folder


def peft_model(model, *, seed=0, size=0.1, **config):
    """As PEFT starts an adapter it adds nothing, so its second factors get random values of this size."""
    with torch.random.fork_rng(), torch.no_grad(), warnings.catch_warnings(action="ignore"):
        torch.manual_seed(seed)
        config = LoraConfig(**{"r": 4, "lora_alpha": 8, "target_modules": "all-linear", **config})
        adapted = get_peft_model(copy.deepcopy(reference_model(str(model))), config)
        for name, parameter in adapted.named_parameters():
            if "lora_B" in name:
                parameter.normal_(0, size)
    return adapted.eval()


def saved(adapted, folder=None):
    with warnings.catch_warnings(action="ignore"):
        adapted.save_pretrained(folder := folder or scratch_folder("adapter"))
    return folder


def token_logprobs(model, ids):
    """Of each token but the first, as a tensor."""
    return model(torch.tensor([ids])).logits[0, :-1].log_softmax(-1)[range(len(ids) - 1), ids[1:]]


@torch.no_grad()
def expected(model, ids):
    return token_logprobs(model, ids).numpy()
