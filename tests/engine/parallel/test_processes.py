"""Tensor parallelism with real processes."""

import json
import os
import shlex
import signal
import subprocess
import sys

import psutil
import pytest
import torch

from logitd import LLM, EngineError, SamplingParams
from logitd.cli import main
from logitd.engine.models.checkpoint import locate
from tests.support.comparison import greedy, random_prompts
from tests.support.cuda import DEVICE, INTERPRETER_WARNINGS
from tests.support.engine import Driver
from tests.support.families import tiny_family
from tests.support.models import SMOL, real_text, tiny_model
from tests.support.parallel import followers_of, has_ended, unverified_cuda_backend
from tests.support.server import FAULTS, ROOT, InProcessServer, Server, events, reply_on, wait_until

PATH = "/v1/completions"
SPLIT = ("--tensor-parallel-size", 2, "--device", "cpu")
SLOW = {"prompt": "a", "cache_salt": "slow", "ignore_eos": True}


def results(model, size, prompts):
    with Driver(model, tensor_parallel_size=size, dtype="bfloat16", device="cpu", kv_cache_tokens=600) as driver:
        assert len(followers_of()) == size - 1
        bits = [outcome.bits for outcome in driver.run_all(*map(greedy, prompts))]
    assert not followers_of()
    return bits, driver.engine.weights.fingerprint


def assert_fails_cleanly(server, follower_signal, cause):
    [follower] = followers_of(server.process.pid)
    with (
        server.send(PATH, **SLOW, max_tokens=1000) as plain,
        server.send(PATH, **SLOW, max_tokens=1000, stream=True) as streamed,
    ):
        server.wait_for(open_requests=2, sequences_running=2)
        follower.send_signal(follower_signal)
        assert server.process.wait(10) == 1
        assert reply_on(plain).status == 503
        assert events(reply_on(streamed).read())[-1]["error"]["code"] == "engine_dead"
    assert f"The engine has stopped: process 1 of 2 {cause}" in server.log
    assert "Traceback" not in server.log and has_ended(follower)


def test_a_server_listens_on_loopback_has_the_same_bits_and_ends_when_a_process_is_killed():
    model, request = tiny_model(), {"prompt": "Once upon a", "seed": 1, "logprobs": 3, "echo": True}
    starting = Server(model, *SPLIT, program=FAULTS)
    with starting as server, InProcessServer(model, device="cpu") as whole:
        split, expected = server.complete(**request), whole.complete(**request)
        assert all(split[field] == expected[field] for field in ("choices", "system_fingerprint"))
        processes = [psutil.Process(server.process.pid), *followers_of(server.process.pid)]
        assert {each.laddr.ip for process in processes for each in process.net_connections()} == {"127.0.0.1"}
        assert_fails_cleanly(server, signal.SIGKILL, "was killed by signal 9")


@pytest.mark.slow
def test_a_process_that_stands_still_ends_the_server():
    with Server(tiny_model(), *SPLIT, "--tensor-parallel-timeout", 5, program=FAULTS) as server:
        assert_fails_cleanly(server, signal.SIGSTOP, "has given no sign of life for 5 s")


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_no_process_outlives_the_server(number):
    with Server(tiny_model(), *SPLIT, program=FAULTS) as server, server.send(PATH, **SLOW, max_tokens=20) as request:
        [follower] = followers_of(server.process.pid)
        server.wait_for(open_requests=1)
        server.process.send_signal(number)
        if number == signal.SIGTERM:  # A supervisor sends it to every process.
            follower.send_signal(number)
            assert json.load(reply_on(request))["usage"]["completion_tokens"] == 20
            assert server.process.wait(10) == 0
        wait_until(lambda: has_ended(follower), seconds=10)


@pytest.mark.slow
def test_an_idle_llm_learns_the_cause():
    with LLM(tiny_model(), tensor_parallel_size=2, device="cpu") as llm:
        [follower] = followers_of()
        follower.kill()
        wait_until(lambda: llm._engine.failure, seconds=10)
        with pytest.raises(EngineError, match="process 1 of 2 was killed by signal 9"):
            llm.generate("a", SamplingParams(max_tokens=1))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama", "qwen3_moe", "qwen3_5_text"])
def test_dense_expert_and_delta_models_have_equal_bits_at_sizes_1_2_and_4(name):
    model, prompts = tiny_family(name), random_prompts(1, 70, 9)
    assert results(model, 1, prompts) == results(model, 2, prompts) == results(model, 4, prompts)


@pytest.mark.slow
@INTERPRETER_WARNINGS
@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="NCCL needs a card for each process")
def test_the_cuda_kernels_have_equal_bits_at_size_2():
    """The matrices are deep enough to be summed in spans. Whole, one is too wide for that."""
    sizes = {"hidden_size": 1024, "head_dim": 16, "intermediate_size": 1040, "num_hidden_layers": 1}
    model, [prompt], found = tiny_family("llama", **sizes), random_prompts(9), []
    for size in (1, 2):
        settings = {"device": DEVICE, "dtype": "bfloat16", "kv_cache_tokens": 64, "max_num_batched_tokens": 16}
        with Driver(model, unverified_cuda_backend, tensor_parallel_size=size, **settings) as driver:
            found.append(driver.run(**greedy(prompt, 3)).bits)
    assert found[0] == found[1] and found[0][-1] == "length"


@pytest.mark.slow
def test_smollm_has_equal_bits_at_size_3():
    text = real_text(SMOL, 200)
    assert results(SMOL, 3, [text, text[50:60]]) == results(SMOL, 1, [text, text[50:60]])


@pytest.mark.slow
def test_each_of_two_processes_holds_under_60_percent_of_a_larger_model():
    def resident(model):
        with Server(model, *SPLIT, "--max-num-batched-tokens", 64) as server:
            assert server.complete("The capital of France is", max_tokens=1, temperature=0)["choices"]
            processes = [psutil.Process(server.process.pid), *followers_of(server.process.pid)]
            return [process.memory_info().rss for process in processes]

    folder = locate("HuggingFaceTB/SmolLM2-1.7B-Instruct", None, weights=True)
    weights = (folder / "model.safetensors").stat().st_size
    shares = [(large - small) / weights for large, small in zip(resident(folder), resident(tiny_model()), strict=True)]
    assert len(shares) == 2 and 0.45 < min(shares) <= max(shares) < 0.6, shares


def on_two_torchrun_nodes(*arguments):
    """torchrun listens on every interface, so the nodes get a network of their own, with only loopback in it."""
    alone = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc", "sh", "-ec"]
    if subprocess.run(shlex.join([*alone, "ip link set lo up"]), shell=True).returncode:
        pytest.skip("no network namespace can be made here")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1"]
    split = ["-m", "logitd", *map(str, (*arguments, *SPLIT))]
    first, second = (shlex.join([*torchrun, f"--node-rank={rank}", *split]) for rank in (0, 1))
    script, env = f"ip link set lo up; {second} & {first}; wait $!", os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    return subprocess.check_output([*alone, script], cwd=ROOT, env=env, text=True, timeout=300)


@pytest.mark.slow
def test_two_torchrun_nodes_score_a_file_with_the_same_bits(tmp_path):
    (rows := tmp_path / "rows.jsonl").write_text('{"text": "Once upon a time"}\n{"text": "1, 2, 3"}\n')
    score = ["score", str(rows), "--model", str(tiny_model()), "--output"]
    on_two_torchrun_nodes(*score, tmp_path / "split.jsonl")
    assert main([*score, str(tmp_path / "whole.jsonl"), "--device", "cpu"]) == 0
    assert (tmp_path / "split.jsonl").read_text() == (tmp_path / "whole.jsonl").read_text()


@pytest.mark.slow
def test_two_torchrun_nodes_check_a_models_first_layers():
    report = json.loads(on_two_torchrun_nodes("check", tiny_model(), "--layers", 1, "--max-model-len", 50, "--json"))
    assert report["passed"] and report["about"]["layers compared"] == "1 of 2"
