"""LoRA in the engine, with PEFT as the reference."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from logitd.engine.backends.reference import ReferenceBackend
from logitd.engine.models.peft import tensors_of
from logitd.engine.scores import ScoreSpec
from logitd.engine.startup import tuned_backend
from logitd.errors import InvalidRequestError
from tests.support.adapters import expected, peft_model, saved, token_logprobs
from tests.support.comparison import V
from tests.support.cuda import DEVICE, INTERPRETER_WARNINGS, cuda_backend
from tests.support.engine import Driver
from tests.support.families import tiny_family
from tests.support.models import SMOL, real_text, reference_model, tiny_model

IDS = np.random.default_rng(0).integers(3, V, 45).tolist()
SMALL = {"max_model_len": 128, "kv_cache_tokens": 2048}
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
# Where PEFT's own "all-linear" takes in what cannot be adapted here.
TARGETS = {
    "deepseek_v3": ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj"],
    "granitemoe": ATTENTION,
    "gpt_oss": ATTENTION,
    "qwen3_next": [*ATTENTION, "in_proj_qkvz", "in_proj_ba", "out_proj", "shared_expert_gate"],
}
ONE_OF_EACH_LAYOUT = ["llama-biases-tied", "cohere", "gemma4_text", "gpt2", "gpt_neox", "granite", "phi3", *TARGETS]


def small_llama(**config):
    return tiny_model(vocab_size=V, **config)


def scored(driver, adapter, ids=IDS):
    return driver.run(prompt=ids, prompt_scores=ScoreSpec(), adapter=adapter).prompt_rows["logprob"][1:]


def load(driver, name, adapted, **options):
    return driver.engine.load_adapter(name, tensors_of(adapted), **options).result()


@pytest.fixture(scope="module")
def driver():
    with Driver(small_llama(), dtype="float32", **SMALL) as driver:
        yield driver


@pytest.mark.parametrize("family", ONE_OF_EACH_LAYOUT)
def test_each_layout_of_matrices_equals_peft(family):
    adapted = peft_model(model := tiny_family(family), target_modules=TARGETS.get(family, "all-linear"))
    with Driver(model, dtype="float32", lora_modules={"a": saved(adapted)}, **SMALL) as driver:
        base, values = scored(driver, None), scored(driver, "a")
    np.testing.assert_allclose(values, expected(adapted, IDS), atol=2e-4)
    assert abs(values - base).max() > 0.01


@pytest.mark.parametrize(
    "config",
    [
        {"r": 1},
        {"r": 37, "use_rslora": True, "size": 0.02},
        {"target_modules": ["v_proj", "up_proj"], "layers_to_transform": [1]},
        {"rank_pattern": {"k_proj": 19, "layers.1.mlp.gate_proj": 2}, "alpha_pattern": {"^model.layers.0.*": 3}},
        {"target_modules": ["lm_head", "o_proj"]},
    ],
)
def test_options_equal_peft_from_a_folder_and_from_memory(driver, config):
    adapted = peft_model(small_llama(), **config)
    from_folder = driver.engine.load_adapter("folder", saved(adapted)).result()
    np.testing.assert_allclose(scored(driver, "folder"), expected(adapted, IDS), atol=2e-4)
    assert load(driver, "memory", adapted).fingerprint == from_folder.fingerprint != driver.engine.weights.fingerprint
    assert scored(driver, "memory").tobytes() == scored(driver, "folder").tobytes()


@INTERPRETER_WARNINGS
@pytest.mark.parametrize(
    ("factory", "dtype"),
    [
        (ReferenceBackend, "float32"),
        (tuned_backend, "bfloat16"),
        pytest.param(cuda_backend, "float16", marks=pytest.mark.slow),
    ],
)
def test_other_back_ends_equal_peft(factory, dtype):
    model, ids = small_llama(num_hidden_layers=1, mlp_bias=True), IDS[:19]
    adapted, device = peft_model(model, r=18, size=0.05), DEVICE if factory is cuda_backend else "cpu"
    with Driver(model, factory, dtype=dtype, device=device, max_num_batched_tokens=64, **SMALL) as driver:
        load(driver, "a", adapted)
        both = driver.run_all(*({"prompt": ids, "prompt_scores": ScoreSpec(), "adapter": name} for name in ("a", None)))
    for outcome, reference in zip(both, (adapted, reference_model(str(model))), strict=True):
        tolerance = {"float32": 2e-4, "bfloat16": 5e-3, "float16": 2e-2}[dtype]
        np.testing.assert_allclose(outcome.prompt_rows["logprob"][1:], expected(reference, ids), atol=tolerance)


@pytest.mark.parametrize("family", ["llama", "gemma4_text", "qwen3_5_text"])
def test_a_batch_of_many_adapters_has_the_bits_of_each_alone(family):
    model, rng = tiny_family(family), np.random.default_rng(1)
    settings = [{"r": 3}, {"r": 20, "size": 0.02}, {"target_modules": ["down_proj"]}, {"target_modules": ["lm_head"]}]
    adapters = {f"a{n}": peft_model(model, seed=n, **config) for n, config in enumerate(settings)}
    requests = [
        {"prompt": IDS[: rng.integers(2, 45)], "adapter": name, "max_tokens": 12, "seed": n, "samples": 1 + n % 2}
        | {"scores": ScoreSpec(k=2), "prompt_scores": ScoreSpec(k=n % 3)}
        for n, name in enumerate([None, *adapters] * 3)
    ]
    with Driver(model, dtype="bfloat16", enable_prefix_caching=False, speculative_model="none", **SMALL) as alone:
        wanted = {}
        for name in [None, *adapters]:
            if name:
                load(alone, "only", adapters[name])
            for n, request in enumerate(requests):
                if request["adapter"] == name:
                    wanted[n] = [outcome.bits for outcome in alone.run_all(request | {"adapter": name and "only"})]
    with Driver(model, dtype="bfloat16", max_num_batched_tokens=37, max_num_seqs=9, **SMALL) as together:
        for name, adapted in adapters.items():
            load(together, name, adapted)
        for _ in range(2):  # The second time from the cache.
            assert [one.bits for one in together.run_all(*requests)] == [b for n in sorted(wanted) for b in wanted[n]]


def test_replacing_an_adapter_keeps_the_bases_cache_and_its_own_running_requests(driver):
    old, new = (peft_model(small_llama(), seed=seed) for seed in (1, 2))
    request = {"prompt": IDS[:5], "max_tokens": 100, "temperature": 0, "scores": ScoreSpec(), "adapter": "policy"}
    load(driver, "policy", old, version=4)
    base, wanted = scored(driver, None), driver.run(**request)
    [running] = driver.submit(request)
    driver.engine.pause("keep").result()
    assert load(driver, "policy", new).version == 5
    [held] = driver.submit({"prompt": IDS, "prompt_scores": ScoreSpec(), "adapter": "policy"})
    driver.engine.resume().result()
    driver.wait([running, held])
    assert (running.bits, set(running.versions), held.first_version) == (wanted.bits, {4}, 5)
    np.testing.assert_allclose(held.prompt_rows["logprob"][1:], expected(new, IDS), atol=2e-4)

    rows = driver.engine.stats().forward_rows
    assert scored(driver, None).tobytes() == base.tobytes()
    assert driver.engine.stats().forward_rows == rows
    assert len(driver.engine._runner.model.adapters.tensors()) == 2 * len(driver.engine.adapters)


def test_an_adapter_follows_a_new_base_and_can_be_unloaded():
    with Driver(small_llama(), dtype="float32", **SMALL) as driver:
        before = load(driver, "a", peft_model(small_llama()))
        scored(driver, "a")
        driver.engine.update_weights(other := tiny_model(seed=1, vocab_size=V)).result()
        np.testing.assert_allclose(scored(driver, "a"), expected(peft_model(other), IDS), atol=2e-4)
        assert driver.engine.adapters["a"].weights.fingerprint != before.fingerprint
        driver.engine.unload_adapter("a").result()
        assert driver.run(prompt=IDS, adapter="a").cause.code == "model_not_found"
        with pytest.raises(InvalidRequestError, match="no adapter is named 'a'"):
            driver.engine.unload_adapter("a").result()


def test_more_adapters_than_the_first_table_holds(driver):
    for n in range(20):
        load(driver, f"n{n}", adapted := peft_model(small_llama(), seed=n, r=2, target_modules=["q_proj"]))
    np.testing.assert_allclose(scored(driver, "n19"), expected(adapted, IDS), atol=2e-4)


A, B = (f"base_model.model.model.layers.0.self_attn.q_proj.lora_{factor}.weight" for factor in "AB")


@pytest.mark.parametrize(
    ("config", "tensors", "cause"),
    [
        ({"use_dora": True}, {}, "use_dora"),
        ({"bias": "all"}, {}, "option bias"),
        ({"modules_to_save": ["lm_head"]}, {}, "modules_to_save"),
        ({"target_parameters": ["experts.down_proj"]}, {}, "target_parameters"),
        ({"init_lora_weights": "pissa"}, {}, "init_lora_weights"),
        ({"peft_type": "IA3"}, {}, "peft_type"),
        ({"an_option_of_next_year": 1}, {}, "an_option_of_next_year"),
        ({"lora_alpha": "8"}, {}, "lora_alpha"),
        ({"alpha_pattern": {"(": 1}}, {}, "alpha_pattern"),
        ({"r": 5}, {}, "has rank 4"),
        ({"target_modules": ["k_proj"]}, {}, "target_modules leave out"),
        ({"target_modules": ".*k_proj"}, {}, "target_modules leave out"),
        ({}, {B: None}, "lacks its lora_B"),
        ({}, {A: torch.zeros(4, 63)}, "shapes"),
        ({}, {A: torch.full((4, 64), torch.nan)}, "NaN"),
        ({}, {A: torch.zeros(4, 64, dtype=torch.int32)}, "floats"),
        ({}, {name.replace(".0.", ".2."): torch.zeros(4, 4) for name in (A, B)}, "layers.2.self_attn.q_proj is not"),
        ({}, {"base_model.model.model.embed_tokens.lora_embedding_A": torch.zeros(4, V)}, "lora_embedding_A"),
    ],
)
def test_a_bad_adapter_is_refused_by_name_and_changes_nothing(driver, good_folder, tmp_path, config, tensors, cause):
    driver.engine.load_adapter("good", good_folder).result()
    before = driver.engine.adapters["good"]
    shutil.copytree(good_folder, tmp_path, dirs_exist_ok=True)
    config_file, weights_file = tmp_path / "adapter_config.json", tmp_path / "adapter_model.safetensors"
    config_file.write_text(json.dumps(json.loads(config_file.read_text()) | config))
    edited = load_file(good_folder / weights_file.name) | tensors
    save_file({name: tensor for name, tensor in edited.items() if tensor is not None}, weights_file)
    with pytest.raises(InvalidRequestError, match=cause):
        driver.engine.load_adapter("good", tmp_path)
    assert driver.engine.adapters["good"] is before


def test_an_adapter_for_another_base_is_served_with_a_warning(driver, good_folder, tmp_path, caplog):
    shutil.copytree(good_folder, tmp_path, dirs_exist_ok=True)
    config = json.loads((file := tmp_path / "adapter_config.json").read_text())
    for base, warns in ((driver.engine.config.model, False), ("some/other-model", True)):
        file.write_text(json.dumps(config | {"base_model_name_or_path": base}))
        driver.engine.load_adapter("good", tmp_path).result()
        assert ("was trained on" in caplog.text) == warns


@pytest.mark.parametrize("other", [lambda: tiny_family("gpt_neox"), lambda: small_llama(intermediate_size=40)])
def test_an_adapter_that_does_not_fit_names_its_own_base(driver, other):
    with pytest.raises(InvalidRequestError, match=f"trained on {other()}"):
        load(driver, "other", peft_model(other()))


@pytest.fixture(scope="module")
def good_folder():
    return saved(peft_model(small_llama()))


@pytest.mark.slow
def test_a_real_model_equals_peft():
    ids, trained = real_text(SMOL, 64), peft_model(SMOL, r=16, lora_alpha=32, size=0.01)
    with Driver(SMOL, dtype="float32", **SMALL) as driver:
        load(driver, "a", trained)
        np.testing.assert_allclose(scored(driver, "a", ids), expected(trained, ids), atol=1e-3)


# A step of 1e-6 moves a token's logprob by 0.001, which is less than the error of 16 bits.
@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "learning_rate"), [("auto", 1e-5), ("float32", 1e-6)])
def test_a_real_model_follows_one_small_adam_step(dtype, learning_rate):
    ids = real_text(SMOL, 64)
    with Driver(SMOL, dtype=dtype, **SMALL) as driver:
        for size in (0, 0.01):  # A new adapter, and a trained one.
            adapted = peft_model(SMOL, r=16, lora_alpha=32, size=size)

            def served_and_own(adapted=adapted):
                load(driver, "a", adapted)
                return np.sum([scored(driver, "a", ids), expected(adapted, ids)], axis=1, dtype=np.float64)

            before = served_and_own()
            (-token_logprobs(adapted, ids).sum()).backward()
            torch.optim.Adam([p for p in adapted.parameters() if p.requires_grad], lr=learning_rate).step()
            served, wanted = served_and_own() - before
            assert wanted > 0 and served == pytest.approx(wanted, rel=0.1)
