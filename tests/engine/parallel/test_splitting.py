"""Split models have the bits of whole ones. The followers here are threads; test_processes.py has real ones."""

import threading
from unittest.mock import Mock

import psutil
import pytest
import torch

from logitd.engine.models.families import describe
from logitd.engine.models.loading import read_config
from logitd.engine.models.peft import tensors_of
from logitd.engine.models.spec import Matrix
from logitd.engine.models.splitting import split
from logitd.engine.parallel import leader
from logitd.engine.request import Sampling
from logitd.engine.runner import Runner
from logitd.engine.scores import ScoreSpec
from logitd.errors import InvalidRequestError, StartupError, UnavailableError
from tests.support.adapters import peft_model
from tests.support.comparison import greedy, random_prompts
from tests.support.engine import Driver
from tests.support.families import CONFIGS, tiny_family
from tests.support.models import edited_model, reference_model
from tests.support.parallel import follow_in_threads
from tests.support.quantized import quantized_and_plain

SMALL = {"kv_cache_tokens": 600, "max_model_len": 300, "max_num_batched_tokens": 48, "device": "cpu"}
# Between them, these have every way of splitting.
MECHANISMS = ["cohere", "deepseek_v3", "gemma4_text", "gpt2", "gpt_oss", "olmo2", "qwen3_next"]


@pytest.fixture(autouse=True)
def _threads(monkeypatch):
    follow_in_threads(monkeypatch)


def bits(driver):
    short, long, other = random_prompts(1, 70, 9)
    drawn = {**greedy(other), "sampling": Sampling(0.8, seed=1), "samples": 2}
    outcomes = driver.run_all(greedy(short), greedy(long), drawn) + driver.run_all(greedy(long[:40] + other))
    return [outcome.bits for outcome in outcomes], driver.engine.weights.fingerprint


def results(model, size, **settings):
    with Driver(model, tensor_parallel_size=size, **SMALL | settings) as driver:
        return bits(driver)


def slow_unless(quick, cases):
    return [pytest.param(case, marks=() if case in quick else pytest.mark.slow) for case in cases]


@pytest.mark.parametrize("name", slow_unless(["deepseek_v3", "olmo2", "qwen3_next"], CONFIGS))
def test_every_family_has_the_same_bits_at_any_size_and_after_an_update(name):
    new = tiny_family(name)
    expected = results(new, 1, dtype="bfloat16")
    assert results(new, 4, dtype="bfloat16") == expected
    if name not in MECHANISMS:
        return
    with Driver(tiny_family(name, seed=1), tensor_parallel_size=2, dtype="bfloat16", **SMALL) as driver:
        driver.engine.update_weights(reference_model(str(new)).state_dict()).result()
        assert bits(driver) == expected


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        # Each process has two of a key head's three queries, or one each of two key heads'. No width divides by 3.
        ("qwen2_moe", {"num_attention_heads": 6, "head_dim": 16, "moe_intermediate_size": 4}),
        ("qwen3_5_text", {"num_attention_heads": 3, "num_key_value_heads": 1, "linear_num_value_heads": 6}),
    ],
)
def test_widths_are_padded_and_key_heads_repeated(name, changes):
    model = tiny_family(name, **changes)
    assert results(model, 3) == results(model, 1)


@pytest.mark.parametrize("name", MECHANISMS)
def test_every_share_knows_the_shape_of_its_whole_matrix(name):
    """A card's order of sums depends on it, and so does what can take an adapter."""
    whole = describe(read_config(tiny_family(name), name), name)
    shares = split(whole, 1, 4).all(Matrix)
    assert [one.split_from or one.outputs for one in shares] == [one.outputs for one in whole.all(Matrix)]
    assert [one.is_stack for one in shares] == [one.count > 1 for one in whole.all(Matrix)]


def test_windowed_layers_with_a_cache_of_their_own():
    model, [prompt] = tiny_family("mistral", sliding_window=64), random_prompts(450)
    found, tight = [], SMALL | {"kv_cache_tokens": 400, "max_model_len": 512}
    for size in (1, 2):
        with Driver(model, tensor_parallel_size=size, **tight) as driver:
            found.append([driver.run(**greedy(ids)).bits for ids in (prompt, [*prompt[:90], 7])])
    assert found[0] == found[1] and found[0][0][-1] == "length"


def test_hidden_states_and_routed_experts_are_reported_whole():
    model, found = tiny_family("qwen3_moe"), []
    for size in (1, 2):
        with Driver(model, tensor_parallel_size=size, **SMALL) as driver:
            found.append(driver.run(**greedy([5, 6, 7]) | {"scores": ScoreSpec(hidden=64, experts=3)}).rows)
    assert found[0].tobytes() == found[1].tobytes() and found[0]["hidden"].any() and found[0]["experts"].any()


def test_another_size_is_refused_with_those_that_work():
    with pytest.raises(StartupError, match=r"among 3 processes. --tensor-parallel-size can be 1, 2, 4\.$"):
        results(tiny_family("llama"), 3)
    with pytest.raises(StartupError, match=r"can be 1, 2\.$"):
        results(tiny_family("qwen3_5_text", linear_num_value_heads=6), 4)


@pytest.mark.parametrize("case", slow_unless(["fp8-block"], ["fp8-block", "awq", "gptq", "int4-zeros", "mxfp4"]))
def test_low_bit_checkpoints(case):
    (old, _), (new, _) = quantized_and_plain(case, seed=1), quantized_and_plain(case)
    expected = results(new, 1)
    assert results(new, 2) == expected
    with Driver(old, tensor_parallel_size=2, **SMALL) as driver:
        driver.engine.update_weights(new).result()
        assert bits(driver) == expected


def test_int8_and_a_draft_model_whose_heads_could_not_be_shared():
    model, draft = tiny_family("llama"), tiny_family("llama", num_attention_heads=1, num_key_value_heads=1)
    expected = results(model, 1, quantization="int8", speculative_model="none")
    assert results(model, 2, quantization="int8", speculative_model=str(draft)) == expected


def test_guesses_are_verified_by_all_processes():
    model, [prompt] = tiny_family("qwen3_next"), random_prompts(5)
    repeating = {**greedy(prompt, 60), "sampling": Sampling(0.2, seed=1, allowed_token_ids=[7, 8])}
    with Driver(model, tensor_parallel_size=2, **SMALL) as halved, Driver(model, **SMALL) as whole:
        assert halved.run(**repeating).bits == whole.run(**repeating).bits
        assert 0 < halved.engine.stats().accepted_guesses < halved.engine.stats().guessed_tokens


def test_a_refused_update_and_an_overflow_leave_the_processes_in_step():
    model, token = tiny_family("llama"), 2
    model = edited_model(model, lambda weights: weights["model.embed_tokens.weight"][token].fill_(3e38))
    with Driver(model, tensor_parallel_size=2, **SMALL) as driver:
        with pytest.raises(InvalidRequestError, match="are missing"):
            driver.engine.update_weights({"lm_head.weight": torch.zeros(500, 64)})
        assert driver.run(**greedy([5, token])).finish_reason == "error"
        assert bits(driver) == results(model, 1)


def test_a_bad_value_that_only_a_follower_reads_stops_the_start():
    model = edited_model(tiny_family("llama"), lambda weights: weights["lm_head.weight"][-1].fill_(torch.nan))
    with pytest.raises(StartupError, match=r"process 1 of 2 failed: .* lm_head.weight holds NaN"):
        results(model, 2)


def test_a_start_that_fails_does_not_wait_for_the_abort(monkeypatch):
    """NCCL's waits until the CUDA graphs are gone, and the error's traceback holds them."""
    graphs_gone, aborted = threading.Event(), threading.Event()

    def connect(group, *arguments, right=leader.Leader._connect, **options):
        right(group, *arguments, **options)
        group._devices = Mock(wraps=group._devices, abort=lambda: [graphs_gone.wait(30), aborted.set()])

    monkeypatch.setattr(leader.Leader, "_connect", connect)
    monkeypatch.setattr(leader, "_ABORT_SECONDS", 0)
    with pytest.raises(StartupError, match="The cache holds 20 tokens"):
        results(tiny_family("llama"), 2, kv_cache_tokens=20)
    assert not aborted.is_set()
    graphs_gone.set()
    assert aborted.wait(30)


@pytest.mark.parametrize("name", ["llama", "granitemoe"])
def test_the_files_are_read_only_once_in_all(name):
    sizes = {"hidden_size": 512, "intermediate_size": 512, "num_key_value_heads": 4, "num_hidden_layers": 1}
    model, count = tiny_family(name, **sizes), psutil.Process().io_counters
    results(model, 2)  # Whatever is imported on first use.
    before = count().read_chars
    with Driver(model, tensor_parallel_size=2, **SMALL):
        assert 1 < (count().read_chars - before) / (model / "model.safetensors").stat().st_size < 1.1


@pytest.mark.parametrize(
    ("name", "targets"),
    [
        pytest.param("llama", "all-linear", marks=pytest.mark.slow),
        ("olmo2", ["q_proj", "v_proj", "o_proj", "up_proj"]),  # No process holds rows of both of the first two.
        pytest.param("qwen3_next", ["q_proj", "in_proj_qkvz", "in_proj_ba", "out_proj"], marks=pytest.mark.slow),
        pytest.param("deepseek_v3", ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa"], marks=pytest.mark.slow),
        pytest.param("gpt2", "all-linear", marks=pytest.mark.slow),
    ],
)
def test_adapters(name, targets):
    model, found = tiny_family(name), []
    adapter, [prompt] = tensors_of(peft_model(model, target_modules=targets)), random_prompts(20)
    for size in (1, 4):
        with Driver(model, tensor_parallel_size=size, dtype="bfloat16", **SMALL) as driver:
            driver.engine.load_adapter("a", adapter).result()
            found.append([each.bits for each in driver.run_all(greedy(prompt), greedy(prompt) | {"adapter": "a"})])
    assert found[0] == found[1] and found[0][0] != found[0][1]


def in_followers(monkeypatch, name, fault):
    """Run `fault` before this method of the runner."""
    method = getattr(Runner, name)

    def faulty(*arguments, **keywords):
        if threading.current_thread().name != "logitd-engine":
            fault()
        return method(*arguments, **keywords)

    monkeypatch.setattr(Runner, name, faulty)


def test_when_only_a_follower_lacks_room_the_call_is_refused_and_all_go_on(monkeypatch):
    def lack():
        raise MemoryError

    model = tiny_family("llama")
    adapter = tensors_of(peft_model(model))
    with Driver(model, tensor_parallel_size=2, **SMALL) as driver:
        for name in ("release_weights", "load_adapter"):
            in_followers(monkeypatch, name, lack)
        with pytest.raises(UnavailableError, match="stays awake"):
            driver.engine.sleep(1).result()
        with pytest.raises(UnavailableError, match="too little free memory for this adapter"):
            driver.engine.load_adapter("a", adapter).result()
        assert not driver.engine._runner.model.adapters.tensors()
        assert bits(driver) == results(model, 1)


def test_each_process_keeps_half_of_the_keys_and_values():
    """The layers are as many as SmolLM2-1.7B's. A slot also holds a hidden state, which is not split."""
    model = tiny_family("llama", num_hidden_layers=24, num_key_value_heads=4)
    with Driver(model, tensor_parallel_size=2, **SMALL) as halved:
        assert halved.engine._runner.slot_bytes == 4 * (24 * 2 * 64 // 2 + 64)


@pytest.mark.slow
@pytest.mark.parametrize("hangs", [False, True])
def test_a_follower_that_raises_or_hangs_in_a_step_stops_the_engine(hangs, monkeypatch):
    """A thread cannot be killed, as a process on another machine cannot, so only a timeout frees the leader."""
    released = threading.Event()
    with Driver(tiny_family("llama"), tensor_parallel_size=2, tensor_parallel_timeout=2, **SMALL) as driver:
        in_followers(monkeypatch, "launch", released.wait if hangs else lambda: 1 / 0)
        outcome = driver.run(**greedy([5]))
        released.set()
    cause = "stuck in one step for 2 s" if hangs else "process 1 of 2 failed: ZeroDivisionError"
    assert outcome.finish_reason == "error" and cause in str(outcome.cause)
