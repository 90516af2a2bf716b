"""Results are right at default precision, or the request fails. No wrong number passes in silence."""

import os
import shutil
import subprocess
import sys
import threading
import warnings

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from logitd import LLM, EngineError, InvalidRequestError, SamplingParams, StartupError
from logitd.engine.models.checkpoint import Safetensors
from logitd.engine.request import Sampling
from logitd.engine.scores import ScoreSpec
from logitd.engine.startup import tuned_backend
from tests.support.comparison import V, greedy, random_prompts
from tests.support.cuda import DEVICE, INTERPRETER_WARNINGS, cuda_backend
from tests.support.engine import Driver
from tests.support.models import (
    SMOL,
    edited_model,
    locate_smol,
    real_text,
    reference_logprobs,
    reference_model,
    tiny_model,
)

pytestmark = INTERPRETER_WARNINGS
BACKENDS = {"cpu": (tuned_backend, "cpu"), "cuda": (cuda_backend, DEVICE)}
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
EMBEDDING, KEY_BIAS = "model.embed_tokens.weight", "model.layers.0.self_attn.k_proj.bias"


def rms_error(driver, model, ids):
    actual = driver.run(prompt=ids, prompt_scores=ScoreSpec()).prompt_rows["logprob"][1:]
    return np.sqrt(np.mean((actual - reference_logprobs(model, ids[:-1])[np.arange(len(ids) - 1), ids[1:]]) ** 2))


@pytest.mark.parametrize(
    ("model", "quantization", "most"),
    [
        (SMOL, None, 0.003),
        (SMOL, "int8", 0.07),
        ("EleutherAI/pythia-160m", None, 0.008),
        pytest.param("HuggingFaceTB/SmolLM2-360M-Instruct", None, 0.003, marks=pytest.mark.slow),
        pytest.param("HuggingFaceTB/SmolLM2-1.7B-Instruct", None, 0.003, marks=pytest.mark.slow),
    ],
)
def test_the_error_on_real_text(model, quantization, most):
    with Driver(model, device="cpu", quantization=quantization) as driver:
        assert rms_error(driver, model, real_text(model, 1200)) <= most


@pytest.mark.slow
@pytest.mark.parametrize("model", [GRANITE, "EleutherAI/pythia-160m", "openai-community/gpt2"])
def test_other_families_are_accurate_and_keep_their_bits_under_load(model):
    """The median, since a router may choose otherwise than in float32 where two experts nearly tie."""
    ids = real_text(model, 1000)
    requests = [greedy(ids[start : start + length], 8) for start, length in ((0, 600), (0, 90), (700, 1), (800, 150))]
    requests += [greedy(ids[600 + 9 * n : 640 + 9 * n], 12) | {"sampling": Sampling(), "seed": n} for n in range(12)]
    with Driver(model, device="cpu", max_num_batched_tokens=200) as driver:
        together = driver.run_all(*requests)
        for index, (request, outcome) in enumerate(zip(requests[:7], together, strict=False)):
            assert driver.run(**request, cache_salt=str(index)).bits == outcome.bits
    expected = reference_logprobs(model, ids[:599])[np.arange(599), ids[1:600]]
    reference_model.cache_clear()  # Granite takes 5 GB.
    assert np.median(abs(together[0].prompt_rows["logprob"][1:] - expected)) <= 0.005


@pytest.mark.parametrize("backend", BACKENDS)
def test_an_offset_that_all_keys_share_costs_no_precision(backend, monkeypatch):
    def plant(weights):
        weights.update({name: tensor.half().float() for name, tensor in weights.items()})
        weights[KEY_BIAS].view(2, 2, 8)[..., 4:] = 3000  # In the dimensions that hardly rotate.

    rope = {"rope_type": "default", "rope_theta": 1e14}
    model = edited_model(tiny_model("qwen2", vocab_size=V, num_hidden_layers=1, rope_parameters=rope), plant)
    factory, device = BACKENDS[backend]

    def error():
        with Driver(model, factory, device=device, dtype="float16", kv_cache_tokens=64, max_model_len=64) as driver:
            return rms_error(driver, model, *random_prompts(30))

    assert error() < 0.005
    monkeypatch.setattr("logitd.engine.weights.measure_key_offsets", lambda *_: None)
    assert error() > 0.02


@pytest.mark.parametrize("model_type", ["llama", "olmo2"])
@pytest.mark.parametrize(("value", "dtype"), [(torch.nan, "auto"), (-torch.inf, "bfloat16"), (7e4, "float16")])
def test_a_weight_that_is_not_finite_stops_start_up(model_type, value, dtype):
    model = edited_model(tiny_model(model_type, vocab_size=V), lambda weights: weights[EMBEDDING][9, 9].fill_(value))
    with pytest.raises(StartupError, match=r"embed_tokens\.weight holds NaN, infinity or a value too large"):
        Driver(model, dtype=dtype)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_request_that_overflows_fails_and_harms_no_other(backend):
    healthy, (factory, device) = tiny_model(vocab_size=V, num_hidden_layers=1), BACKENDS[backend]
    model = edited_model(healthy, lambda weights: weights[EMBEDDING][1].fill_(3e38))
    [prompt] = random_prompts(5)
    settings = {"device": device, "kv_cache_tokens": 64, "max_model_len": 64}
    with Driver(healthy, factory, **settings) as driver:
        expected = driver.run(**greedy(prompt, 2)).bits
    with Driver(model, factory, **settings) as driver:
        # The innocent one shares its prefix with the others, and a tile with the token that overflows.
        *culprits, innocent = driver.run_all(
            {"prompt": [*prompt, 1, 5], "prompt_scores": ScoreSpec()},
            {"prompt": [*prompt, 1], "max_tokens": 2, "temperature": 0},
            {"prompt": [*prompt, 1], "max_tokens": 2, "logit_bias": {4: 1}, "allowed_token_ids": [4]},
            greedy(prompt, 2),
        )
    assert [(outcome.tokens, "overflowed" in str(outcome.cause)) for outcome in culprits] == [([], True)] * 3
    assert innocent.bits == expected


def test_logits_that_overflow_are_no_answer():
    with LLM(edited_model(tiny_model(), lambda weights: weights["lm_head.weight"][7].fill_(3e38))) as llm:
        with pytest.raises(EngineError, match="overflowed"):
            llm.score("The sky is", [" blue", " green", " a little of both"])
        with pytest.raises(EngineError, match="overflowed"):
            llm.generate("The sky is", SamplingParams(max_tokens=30), use_tqdm=False)


def fingerprint(model, **flags):
    with LLM(model, **flags) as llm:
        return llm._frontend.fingerprint()


def test_the_fingerprint_covers_all_that_decides_the_bits_and_nothing_else(tmp_path):
    model = tiny_model()
    (template := tmp_path / "template.jinja").write_text("{{ messages }}")
    same = [
        fingerprint(model),
        fingerprint(
            edited_model(model, lambda _: None), max_model_len=9, max_num_batched_tokens=5, speculative_model="none"
        ),
    ]
    others = [
        fingerprint(edited_model(model, lambda weights: weights[EMBEDDING][31_415, 9].add_(1e-6))),
        fingerprint(model, dtype="bfloat16"),
        fingerprint(model, quantization="int8"),
        fingerprint(model, trust_special_tokens=True),
        fingerprint(model, chat_template=str(template)),
    ]
    template.write_text("{{ messages }}!")
    others.append(fingerprint(model, chat_template=str(template)))
    retokenized = edited_model(model, lambda _: None)
    text = (retokenized / "tokenizer.json").read_text("utf-8")
    (retokenized / "tokenizer.json").write_text(
        text.replace('"individual_digits": true', '"individual_digits": false'), "utf-8"
    )
    others.append(fingerprint(retokenized))
    assert len(set(same)) == 1 and len({*same, *others}) == 1 + len(others)


def test_the_fingerprint_covers_the_arithmetic(monkeypatch):
    def of(factory, device):
        settings = {"device": device, "kv_cache_tokens": 64, "max_model_len": 64}
        with Driver(tiny_model(vocab_size=V, num_hidden_layers=1), factory, **settings) as driver:
            return driver.engine.weights.fingerprint

    seen = [of(*BACKENDS["cpu"]), of(*BACKENDS["cuda"])]
    for name, value, backend in (
        ("logitd.engine.weights.ARITHMETIC_VERSION", -1, "cpu"),
        ("logitd.engine.backends.cpu.backend.HAS_FMA", None, "cpu"),
        ("triton.__version__", "0", "cuda"),
    ):
        with monkeypatch.context() as patch:
            patch.setattr(name, value)
            seen.append(of(*BACKENDS[backend]))
    assert len(set(seen)) == len(seen)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_updated_weights_have_the_bits_and_the_fingerprint_of_a_fresh_start(dtype):
    new, request = tiny_model(vocab_size=V, seed=1), greedy(*random_prompts(30))
    with Driver(tiny_model(vocab_size=V), dtype=dtype) as updated, Driver(new, dtype=dtype) as fresh:
        assert updated.engine.update_weights(new).result().weights.fingerprint == fresh.engine.weights.fingerprint
        assert updated.run(**request).bits == fresh.run(**request).bits


@pytest.mark.parametrize(
    ("dtype", "size", "lost"), [("bfloat16", 1e-6, True), ("bfloat16", 1e-2, False), ("float32", 1e-6, False)]
)
def test_an_update_that_is_mostly_rounded_away_says_so(dtype, size, lost, recwarn):
    warnings.simplefilter("always")
    weights = load_file(tiny_model() / "model.safetensors")
    with LLM(tiny_model(), dtype=dtype) as llm:
        for _ in range(2):
            weights = {name: tensor + size * torch.randn_like(tensor).sign() for name, tensor in weights.items()}
            llm.update_weights(weights)
        llm.update_weights(weights)
    assert sum("--dtype float32" in str(warning.message) for warning in recwarn) == 2 * lost


@pytest.mark.parametrize("change", ["rewritten", "truncated"])
def test_a_checkpoint_that_changes_while_it_is_read_is_refused(tmp_path, monkeypatch, change):
    old, new = (tiny_model(vocab_size=V, seed=seed) / "model.safetensors" for seed in (0, 1))
    file, read, reads = shutil.copy(old, tmp_path), Safetensors.__getitem__, []

    def read_beside_a_copy(files, name):
        reads.append(name)
        if len(reads) == 5:
            shutil.copyfile(new, file) if change == "rewritten" else os.truncate(file, 100)
        return read(files, name)

    with Driver(old.parent) as driver:
        monkeypatch.setattr(Safetensors, "__getitem__", read_beside_a_copy)
        with pytest.raises(InvalidRequestError, match=r"model\.safetensors (changed|cannot be read)"):
            driver.engine.update_weights(tmp_path)
        assert driver.engine.weights.version == 0


def test_updates_beside_a_running_copy_load_one_whole_file_or_none(tmp_path):
    models, done = [tiny_model(vocab_size=V, seed=seed) for seed in (0, 1)], threading.Event()

    def copy_over_and_over():
        while not done.wait(0.012):
            shutil.copyfile(models[np.random.randint(2)] / "model.safetensors", tmp_path / "model.safetensors")

    with Driver(models[0]) as driver:
        whole = {driver.engine.update_weights(model).result().weights.fingerprint for model in models}
        (copier := threading.Thread(target=copy_over_and_over)).start()
        try:
            for _ in range(40):
                try:
                    driver.engine.update_weights(tmp_path).result()
                except InvalidRequestError as refusal:
                    assert refusal.param == "weight_dir"
                assert driver.engine.weights.fingerprint in whole
        finally:
            done.set()
            copier.join()


def test_harmless_rotary_tables_load():
    model, request = tiny_model(vocab_size=V), greedy(*random_prompts(9))
    tables = {f"model.layers.0.self_attn.rotary_emb.{name}_cached": torch.ones(8, 16) for name in ("cos", "sin")}
    with Driver(edited_model(model, lambda weights: weights.update(tables))) as driver, Driver(model) as plain:
        assert driver.run(**request).bits == plain.run(**request).bits


def test_an_offline_start_needs_only_the_files_that_transformers_fetches(tmp_path):
    source = locate_smol()
    repository = shutil.copytree(
        source.parents[1], tmp_path / source.parents[1].name, symlinks=True, copy_function=os.symlink
    )
    for name in ("merges.txt", "vocab.json", "special_tokens_map.json"):
        (repository / "snapshots" / source.name / name).unlink()
    code = f"from logitd import LLM; print(LLM({SMOL!r}).score('The sky is', [' blue']).results[0].is_greedy)"
    env = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)}
    run = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True)
    assert run.stdout in ("True\n", "False\n"), run.stderr[-2000:]
