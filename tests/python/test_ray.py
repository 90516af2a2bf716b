"""A two-worker Ray cluster that stays on loopback."""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import httpx
import psutil
import pytest

from logitd import StartupError
from logitd.engine.config import EngineConfig
from tests.support.llm import tiny_llm
from tests.support.models import tiny_model
from tests.support.server import ROOT, Server, events, wait_until

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:ray")


@pytest.fixture(scope="module")
def cluster():
    with tempfile.TemporaryDirectory(prefix="ray", dir="/tmp") as home, pytest.MonkeyPatch.context() as patch:
        # Even with reporting off, Ray asks the clouds' metadata addresses where it runs, unless this file says.
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # Its own address is loopback, with no probe for one.
        patch.setenv("RAY_TMPDIR", home)
        patch.setenv("PYTHONPATH", str(ROOT), os.pathsep)
        ray = pytest.importorskip("ray")
        assert not ray._private.ray_constants.ENABLE_RAY_CLUSTER, "Ray was imported before it was configured"
        with pytest.MonkeyPatch.context() as at_start:
            at_start.setenv("HOME", home)
            context = ray.init("local", num_cpus=2, num_gpus=0, include_dashboard=False, object_store_memory=200 << 20)
        patch.setenv("RAY_ADDRESS", context.address_info["gcs_address"])
        patch.setenv("RAY_AUTH_TOKEN_PATH", f"{home}/.ray/auth_token")  # Made just now, for this cluster.
        yield ray
        ray.shutdown()


def workers(title):
    """This test's own Ray workers with that in their title."""
    found = []
    for process in psutil.Process().children(recursive=True):
        try:
            found += [process] * (title in " ".join(process.cmdline()))
        except psutil.Error:
            continue
    return found


def comparable(reply):
    return {key: value for key, value in reply.items() if key not in ("id", "created", "usage")}


def test_replicas_answer_as_one_server_and_outlive_a_kill(cluster):
    from ray import serve

    from logitd.cluster.serve import build_app

    with pytest.raises(StartupError, match="LOGITD_API_KEY"):
        build_app({"api_key": []})
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    bodies = [{"prompt": [i + 5] * 300, "seed": i, "logprobs": 2, "prompt_logprobs": 1} for i in range(12)]
    with Server(tiny_model()) as single:
        expected = [comparable(single.post("/v1/completions", **body)) for body in bodies]

    serve.start(http_options={"host": "127.0.0.1", "port": port})
    try:
        serve.run(build_app({"model": str(tiny_model()), "api_key": ["k"]}))
        headers = {"authorization": "Bearer k"}
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", headers=headers, trust_env=False, timeout=60) as http:

            def post(body):
                return http.post("/v1/completions", json=body)

            assert [comparable(post(body).json()) for body in bodies] == expected
            again = [post(body | {"prompt": [*body["prompt"], 9, 9]}).json() for body in bodies]
            assert all(reply["usage"]["prompt_tokens_details"]["cached_tokens"] >= 299 for reply in again)
            chunks = events(post(bodies[0] | {"stream": True}).content)
            assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == expected[0]["choices"][0]["text"]
            assert http.get("/health", headers={"x-request-id": "r1"}).headers["x-request-id"] == "r1"
            assert post({"prompt": [-1]}).json()["error"]["param"] == "prompt"
            assert http.get("/v1/models", headers={"authorization": "Bearer wrong"}).status_code == 401

            endless = {"prompt": "A", "max_tokens": 8000, "n": 64, "ignore_eos": True, "stream": True}
            with http.stream("POST", "/v1/completions", json=endless) as reply:
                next(reply.iter_lines())
            # Each scrape reaches either replica.
            wait_until(lambda: all("logitd_sequences_running 0.0" in http.get("/metrics").text for _ in range(20)), 10)

            victim, _ = workers("ServeReplica:default:Replica")
            victim.send_signal(signal.SIGKILL)
            assert [comparable(post(body).json()) for body in bodies] == expected
    finally:
        serve.shutdown()


@pytest.mark.slow
def test_a_split_copy_gets_a_gpu_for_each_process_and_runs_in_an_actor(cluster, tmp_path):
    from logitd.cluster.placement import worker_resources

    assert worker_resources(3, EngineConfig(device="cuda", tensor_parallel_size=4)) == {"num_gpus": 4}
    (file := tmp_path / "in.jsonl").write_text('{"context": [5], "continuations": [[6, 7, 8]]}')
    flags = ["--model", tiny_model(), "--ray-workers", "1", "--tensor-parallel-size", "2"]
    subprocess.run([sys.executable, "-m", "logitd", "score", file, *flags], cwd=ROOT, check=True, timeout=300)
    [result] = json.loads((tmp_path / "in.scores.jsonl").read_text())["results"]
    assert result["logprob"] == tiny_llm().score([5], [[6, 7, 8]]).results[0].logprob


def test_a_scoring_job_outlives_a_kill(cluster, tmp_path):
    items = [{"context": [i + 5], "continuations": [[6, 7, 8]]} for i in range(4000)]
    (file := tmp_path / "in.jsonl").write_text("".join(json.dumps(item) + "\n" for item in items) + "oops\n")
    output = tmp_path / "in.scores.jsonl"
    command = [sys.executable, "-m", "logitd", "score", file, "--model", tiny_model(), "--ray-workers", "2"]
    with subprocess.Popen(command, cwd=ROOT) as process:
        try:
            wait_until(lambda: process.poll() is not None or (output.exists() and output.stat().st_size), 120)
            busy, *_ = wait_until(lambda: [w for w in workers("_Worker") if ".submit" in w.cmdline()[0]])
            busy.send_signal(signal.SIGKILL)
            assert process.wait(120) == 0
        finally:
            process.kill()
    *records, failure = map(json.loads, output.read_text().splitlines())
    assert [record["line"] for record in records] == list(range(1, 4001))
    assert (failure["line"], "error" in failure) == (4001, True)
    expected = tiny_llm().score(items=items[::40], use_tqdm=False)
    assert [record["results"][0]["logprob"] for record in records[::40]] == [e.results[0].logprob for e in expected]
