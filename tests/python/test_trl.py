"""`logitd.trl` inside TRL's real trainer."""

import numpy as np
import pytest
import torch
from datasets import Dataset
from peft import LoraConfig
from trl import GRPOConfig, GRPOTrainer

from logitd import InvalidRequestError, LogitdError
from logitd.trl import Rollouts
from tests.support.models import tiny_model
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


def new_trainer(folder, rollout_func, lora=False):
    settings = {"max_steps": 3, "learning_rate": 0.01, "max_completion_length": 5, "temperature": TEMPERATURE}
    settings |= {"num_generations": 2, "per_device_train_batch_size": 4, "use_cpu": True, "bf16": False}
    return GRPOTrainer(
        model(),
        lambda completion_ids, **_: [float(np.mean(ids)) for ids in completion_ids],
        GRPOConfig(str(folder), save_strategy="no", **settings),
        Dataset.from_dict({"prompt": PROMPTS}),
        peft_config=LoraConfig(r=4, target_modules="all-linear") if lora else None,
        rollout_func=rollout_func,
    )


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
        for prompt, ids, completion, logprobs in zip(prompts, *rollout.values(), strict=True):
            assert ids == trainer.processing_class.apply_chat_template(prompt, add_generation_prompt=True)["input_ids"]
            logits = trainer.model(torch.tensor([ids + completion])).logits[0, len(ids) - 1 : -1] / TEMPERATURE
            assert logprobs == pytest.approx(logits.log_softmax(-1)[range(len(completion)), completion], abs=1e-3)
        assert len({tuple(ids) for ids in rollout["completion_ids"]}) == len(prompts)
        probes.append(trainer.model(torch.tensor([[5, 6]])).logits)
        return rollout

    new_trainer(tmp_path, checked, lora).train()
    rollouts.close()
    assert len(probes) == 3 and (probes[2] - probes[0]).abs().max() > 0.05  # Stale weights would have been noticed.


@pytest.mark.slow
def test_what_cannot_work_is_said(server, tmp_path):
    trainer = new_trainer(tmp_path, None)
    with pytest.raises(LogitdError, match="401"):
        Rollouts(server.url, api_key="wrong")(PROMPTS, trainer)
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
