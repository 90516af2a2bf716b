import io
import json

import pytest
import torch

from logitd.server.routes.weights import WEIGHT_PATHS
from tests.support.models import reference_logprobs
from tests.support.server import reply_on, wait_until

IDS = [1, 260, 261, 262]


@pytest.fixture
def trained(guarded):
    yield guarded
    guarded.post("/update_weights", weight_dir="0")
    guarded.post("/resume")


def score(server):
    reply = server.post("/v1/logprobs", context=IDS[:1], continuations=[IDS[1:]])
    return reply["results"][0]["logprobs"], reply["system_fingerprint"]


def test_an_update_replaces_cached_scores_and_the_fingerprint(trained, checkpoints):
    _, old = score(trained)
    trained.post("/pause", mode="wait")
    updated = trained.post("/update_weights", weight_dir=str(checkpoints / "1"))
    trained.post("/resume")
    values, new = score(trained)
    assert values == pytest.approx(reference_logprobs(checkpoints / "1", IDS)[range(3), IDS[1:]], abs=1e-3)
    assert old != new == updated["system_fingerprint"]


def test_bad_updates_change_nothing(guarded, checkpoints, tmp_path):
    before = score(guarded)
    (checkpoints / "empty").mkdir()
    (checkpoints / "link").symlink_to(tmp_path)
    for folder in ("empty", "link", "missing", "..", str(tmp_path), "0/config.json", "a\0b"):
        assert guarded.refusal("/update_weights", weight_dir=folder)["param"] == "weight_dir"
    assert score(guarded) == before


@pytest.mark.parametrize("mode", ["abort", "keep"])
def test_pausing_a_running_request(trained, mode):
    body = {"prompt": IDS, "max_tokens": 1000, "ignore_eos": True, "cache_salt": "slow"}
    before = trained.metrics()["generated_tokens_total"]
    with trained.send("/v1/completions", **body) as connection:
        wait_until(lambda: trained.metrics()["generated_tokens_total"] > before)
        assert trained.http.post("/pause", params={"mode": mode}).status_code == 200
        version = trained.post("/update_weights", weight_dir="1")["weight_version"]
        trained.post("/resume")
        [only] = json.load(reply_on(connection))["choices"]
    if mode == "abort":
        assert only["finish_reason"] == "abort"
    else:
        old, new = only["weight_versions"]
        assert only["finish_reason"] == "length" and old == {"first_token": 0, "version": version - 1}
        assert new["version"] == version and 0 < new["first_token"] < 1000


def test_weights_in_the_body_equal_those_from_a_folder(trained, checkpoints):
    from_folder = trained.post("/update_weights", weight_dir="1"), score(trained)
    trained.post("/update_weights", weight_dir="0")
    data = (checkpoints / "1/model.safetensors").read_bytes()
    pieces = iter([data[:3], data[3:7], data[7:100_000], data[100_000:]])
    updated = trained.http.post("/update_weights?weight_version=41", content=pieces).json()
    assert (updated, score(trained)) == (from_folder[0] | {"weight_version": 41}, from_folder[1])
    assert trained.post("/update_weights", weight_dir="1")["weight_version"] == 42


def test_a_bad_file_in_the_body_changes_nothing(guarded, checkpoints):
    before, data = score(guarded), (checkpoints / "1/model.safetensors").read_bytes()
    for query, content, status in [
        ("", data[:-1], 400),
        ("", data[:9], 400),
        ("", b"", 400),
        ("?weight_dir=1", data, 400),
        ("?weight_version=-1", data, 400),
        ("", data + bytes(20 << 20), 413),
    ]:
        assert guarded.http.post(f"/update_weights{query}", content=content).status_code == status
    for zipped in (True, False):
        torch.save({"weight": torch.zeros(1 << 19)}, file := io.BytesIO(), _use_new_zipfile_serialization=zipped)
        reply = guarded.http.post("/update_weights", content=file.getvalue())
        assert (reply.status_code, "send a safetensors file" in reply.text) == (400, True)
    assert score(guarded) == before


@pytest.mark.parametrize("path", WEIGHT_PATHS)
def test_only_the_first_key_changes_the_server(guarded, path):
    reply = guarded.http.post(path, headers={"authorization": "Bearer second-key"})
    assert (reply.status_code, reply.json()["error"]["code"]) == (403, "key_not_allowed")


def test_resetting_the_prefix_cache(guarded):
    guarded.complete(IDS, max_tokens=1)
    guarded.post("/reset_prefix_cache")
    assert guarded.complete(IDS, max_tokens=1)["usage"]["prompt_tokens_details"]["cached_tokens"] == 0


def test_a_scoring_reply_comes_from_one_version_of_the_weights(trained, checkpoints):
    continuations = [[first, *[260] * 500] for first in range(3, 60)]
    before = trained.metrics()["steps_total"]
    with trained.send("/v1/logprobs", False, context=[1], continuations=continuations, cache_salt="slow") as connection:
        wait_until(lambda: trained.metrics()["steps_total"] > before + 3)
        trained.post("/pause", mode="keep")
        assert 0 < trained.metrics()["sequences_waiting"] < len(continuations) - 1
        updated = trained.post("/update_weights", weight_dir="1")
        trained.post("/resume")
        reply = json.load(reply_on(connection))
    fresh = trained.post("/v1/logprobs", context=[1], continuations=continuations)
    assert (reply["results"], reply["system_fingerprint"]) == (fresh["results"], updated["system_fingerprint"])
    assert updated["rounded_away"] == 0


def test_clients_that_leave_a_waiting_pause_hold_no_thread(trained):
    with trained.send("/v1/completions", prompt=IDS, max_tokens=8000, ignore_eos=True, cache_salt="slow"):
        trained.wait_for(sequences_running=1)
        waiting = [trained.send("/pause", mode="wait") for _ in range(12)]
        trained.wait_for(open_requests=13)
        for connection in waiting:
            connection.close()
        trained.wait_for(open_requests=1)
        trained.post("/resume")
        assert trained.complete(IDS, max_tokens=1)["usage"]["completion_tokens"] == 1
        assert trained.metrics()["sequences_running"] == 1


@pytest.mark.parametrize("path", ["/v1/completions", "/v1/logprobs"])
def test_scoring_that_a_pause_aborts_is_an_error_and_not_a_reply_of_nulls(trained, path):
    texts = [[first, *[260] * 500] for first in range(3, 60)]
    echoed = {"prompt": texts, "echo": True, "logprobs": 0, "max_tokens": 0}
    before = trained.metrics()["steps_total"]
    with trained.send(path, **({"continuations": texts} if "logprobs" in path else echoed), cache_salt="slow") as sent:
        wait_until(lambda: trained.metrics()["steps_total"] > before)
        trained.post("/pause")
        reply = reply_on(sent)
        assert (reply.status, json.load(reply)["error"]["code"]) == (503, "aborted")
