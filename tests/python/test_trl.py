"""`logitd.trl` inside TRL's real trainer."""

import copy
from functools import partial

import numpy as np
import pytest
import torch
from datasets import Dataset
from peft import LoraConfig
from trl import GRPOConfig, GRPOTrainer

from logitd import InvalidRequestError, LogitdError
from logitd.trl import Rollouts
from tests.support.models import reference_model, tiny_model
from tests.support.pages import run_page
from tests.support.server import Server

pytestmark = pytest.mark.filterwarnings("ignore:You are using `rollout_func`", "ignore:.*pin_memory")

TEMPERATURE = 0.7
PROMPTS = [[{"role": "user", "content": text}] for text in ("Count to 12345.", "Hi")]


def model():
    return str(tiny_model(tie_word_embeddings=True))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(model(), "--enable-weight-updates", tmp_path_factory.mktemp("empty"), key="a-key") as server:
        yield server


def new_trainer(folder, rollout_func, lora=False, **changes):
    settings = {"max_steps": 3, "learning_rate": 0.01, "max_completion_length": 5, "temperature": TEMPERATURE}
    settings |= {"num_generations": 2, "per_device_train_batch_size": 4, "use_cpu": True, "bf16": False}
    return GRPOTrainer(
        model(),
        lambda completion_ids, **_: [float(np.mean(ids)) for ids in completion_ids],
        GRPOConfig(str(folder), save_strategy="no", **settings | changes),
        Dataset.from_dict({"prompt": PROMPTS}),
        peft_config=LoraConfig(r=4, target_modules="all-linear") if lora else None,
        rollout_func=rollout_func,
    )


def new_logprobs(model, rollout):
    """The trainer's, of all sampled tokens."""
    found = []
    for ids, completion in zip(rollout["prompt_ids"], rollout["completion_ids"], strict=True):
        logits = model(torch.tensor([ids + completion])).logits[0, len(ids) - 1 : -1] / TEMPERATURE
        found += logits.log_softmax(-1)[range(len(completion)), completion].tolist()
    return np.array(found)


@pytest.mark.parametrize("by_url", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("lora", [True, False])
def test_each_rollout_comes_from_the_trainers_current_weights_and_own_ids(request, tmp_path, by_url, lora):
    if by_url:
        (server := request.getfixturevalue("server")).post("/wake_up")
        server.http.post(
            "/update_weights", content=(tiny_model(tie_word_embeddings=True) / "model.safetensors").read_bytes()
        )
    rollouts = (
        Rollouts(server.url, api_key=server.key, sleep=lora) if by_url else Rollouts(sleep=not lora, max_model_len=128)
    )
    probes = []

    @torch.no_grad()
    def checked(prompts, trainer):
        rollout = rollouts(prompts, trainer)
        template = partial(trainer.processing_class.apply_chat_template, add_generation_prompt=True)
        assert rollout["prompt_ids"] == [template(prompt)["input_ids"] for prompt in prompts]
        assert np.concatenate(rollout["logprobs"]) == pytest.approx(new_logprobs(trainer.model, rollout), abs=1e-3)
        assert len({tuple(ids) for ids in rollout["completion_ids"]}) == len(prompts)
        probes.append(trainer.model(torch.tensor([[5, 6]])).logits)
        return rollout

    new_trainer(tmp_path, checked, lora).train()
    rollouts.close()
    assert len(probes) == 3 and (probes[2] - probes[0]).abs().max() > 0.05  # Stale weights would have been noticed.


def test_an_adapters_base_is_the_trainers_and_not_its_checkpoints(tmp_path):
    trainer, rollouts = new_trainer(tmp_path, None, lora=True), Rollouts(max_model_len=128)
    with torch.no_grad():
        trainer.model.get_input_embeddings().weight.mul_(2)
        rollout = rollouts(PROMPTS, trainer)
        assert np.concatenate(rollout["logprobs"]) == pytest.approx(new_logprobs(trainer.model, rollout), abs=1e-3)
    rollouts.close()


@pytest.mark.filterwarnings("error:.*lost in rounding")
@pytest.mark.parametrize("learning_rate", [1e-4, 1e-7])
def test_under_autocast_it_samples_from_the_rounded_weights_that_the_trainer_uses(tmp_path, learning_rate):
    rollouts, errors = Rollouts(max_model_len=128), []

    @torch.no_grad()
    def checked(prompts, trainer):
        rollout, plain = rollouts(prompts, trainer), copy.deepcopy(reference_model(model()))
        plain.load_state_dict(trainer.model.state_dict())
        unrounded = new_logprobs(plain, rollout)
        for matrix in (weight for weight in plain.parameters() if weight.ndim == 2):
            matrix.copy_(matrix.bfloat16())
        errors.append(np.abs(np.concatenate(rollout["logprobs"]) - [new_logprobs(plain, rollout), unrounded]))
        return rollout

    new_trainer(tmp_path, checked, bf16=True, learning_rate=learning_rate).train()
    rollouts.close()
    from_rounded, from_unrounded = np.concatenate(errors, axis=1).mean(axis=1)
    assert len(errors) == 3 and from_rounded < from_unrounded / 4


@pytest.mark.slow
def test_what_cannot_work_is_said(server, tmp_path):
    trainer = new_trainer(tmp_path, None)
    with pytest.raises(LogitdError, match="401"):
        Rollouts(server.url, api_key="wrong")(PROMPTS, trainer)
    adapted = new_trainer(tmp_path, None, lora=True)
    adapted.model.get_base_model().name_or_path = "some/other-model"
    with pytest.raises(LogitdError, match="base is some/other-model"):
        Rollouts(server.url, api_key=server.key)(PROMPTS, adapted)
    trainer.use_vllm = True
    with pytest.raises(InvalidRequestError, match="use_vllm"):
        Rollouts()(PROMPTS, trainer)


@pytest.mark.slow
@pytest.mark.parametrize("lora", [True, False])
def test_the_guide_raises_its_reward(tmp_path, monkeypatch, lora):
    monkeypatch.chdir(tmp_path)
    changes = {} if lora else {'peft_config=LoraConfig(r=16, target_modules="all-linear"),': "", "1e-3": "3e-5"}
    trainer = run_page("guides/rl.md", changes | {'"run",': '"run", save_strategy="no",'})["trainer"]
    trainer.rollout_func.close()
    rewards = [entry["reward"] for entry in trainer.state.log_history if "reward" in entry]
    assert np.mean(rewards[-2:]) > rewards[0] + 3
