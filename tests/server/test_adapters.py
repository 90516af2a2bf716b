"""Adapters and sleep, over HTTP."""

import json

import pytest

from tests.support.adapters import expected, peft_model, saved
from tests.support.models import reference_model

IDS = [1, 260, 261, 262]
LOAD, UNLOAD = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"


@pytest.fixture(scope="module")
def adapted(checkpoints):
    model = peft_model(checkpoints / "0", use_rslora=True)
    saved(model, checkpoints / "adapter")
    return model


@pytest.fixture
def tuned(guarded, adapted):
    guarded.post("/update_weights", weight_dir="0")
    guarded.post(LOAD, lora_name="tuned", lora_path="adapter", weight_version=3)
    yield guarded
    guarded.http.post(UNLOAD, json={"lora_name": "tuned"})


def score(server, model):
    reply = server.post("/v1/logprobs", model=model, context=IDS[:1], continuations=[IDS[1:]])
    return reply["results"][0]["logprobs"], reply["system_fingerprint"]


def test_every_route_takes_an_adapter_as_its_model(tuned, adapted, checkpoints):
    (values, fingerprint), (base, base_fingerprint) = score(tuned, "tuned"), score(tuned, "small")
    assert values == pytest.approx(expected(adapted, IDS), abs=1e-3)
    assert base == pytest.approx(expected(reference_model(str(checkpoints / "0")), IDS), abs=1e-3)
    assert fingerprint != base_fingerprint
    for path, body in {
        "/v1/completions": {"prompt": IDS, "max_tokens": 2},
        "/v1/chat/completions": {"messages": [{"role": "user", "content": "a"}], "max_tokens": 2},
        "/v1/responses": {"input": "a", "max_output_tokens": 16},
        "/inference/v1/generate": {"token_ids": IDS, "sampling_params": {"max_tokens": 2}},
    }.items():
        reply = tuned.post(path, model="tuned", **body)
        assert (reply["model"], reply["system_fingerprint"]) == ("tuned", fingerprint)
    assert reply["choices"][0]["weight_versions"] == [{"first_token": 0, "version": 3}]
    reply = tuned.post("/inference/v1/generate", token_ids=IDS, sampling_params={"model": "tuned", "max_tokens": 1})
    assert (reply["model"], reply["system_fingerprint"]) == ("tuned", fingerprint)
    assert [(one.id, one.parent) for one in tuned.openai.models.list()] == [("small", None), ("tuned", "small")]

    tuned.post("/unload_lora_adapter", lora_name="tuned")
    assert tuned.refusal("/v1/completions", 404, model="tuned", prompt=IDS)["code"] == "model_not_found"
    assert tuned.refusal(UNLOAD, 404, lora_name="tuned")["param"] == "lora_name"


def test_an_adapter_in_the_body_equals_its_folder(tuned, checkpoints):
    wanted, folder = score(tuned, "tuned"), checkpoints / "adapter"
    data, config = (folder / "adapter_model.safetensors").read_bytes(), (folder / "adapter_config.json").read_text()

    def send(data=data, **query):
        return tuned.http.post("/load_lora_adapter", params={"lora_name": "tuned", **query}, content=data)

    assert send(adapter_config=json.dumps({"lora_alpha": 1})).json()["weight_version"] == 4
    assert score(tuned, "tuned") != wanted
    assert send(adapter_config=config).json()["system_fingerprint"] == wanted[1]
    for refused in (
        send(),
        send(adapter_config="{"),
        send(adapter_config="{}"),
        send(data[:-1], adapter_config=config),
    ):
        assert refused.status_code == 400
    assert score(tuned, "tuned") == wanted


def test_prime_rl_loads_its_adapter_under_the_models_own_name(tuned, checkpoints):
    wanted, base = score(tuned, "tuned"), score(tuned, "small")
    loaded = tuned.post(
        "/load_lora_adapter?weight_version=9", lora_name="small", lora_path=str(checkpoints / "adapter")
    )
    assert (loaded["weight_version"], score(tuned, "small"), score(tuned, "default")) == (9, wanted, base)
    tuned.post(UNLOAD, lora_name="small")
    assert score(tuned, "small") == base


def test_bad_loads_change_nothing(tuned, adapted, tmp_path):
    before = score(tuned, "tuned")
    for path in (
        "0",
        "..",
        "missing",
        str(saved(adapted, tmp_path)),
    ):
        assert tuned.refusal(LOAD, lora_name="tuned", lora_path=path)["param"] == "lora_path"
    for fields in ({"lora_name": ""}, {"lora_name": "tuned", "load_inplace": False}):
        assert tuned.refusal(LOAD, lora_path="adapter", **fields)["param"] == "lora_name"
    assert score(tuned, "tuned") == before


def test_sleep_answers_503_until_the_model_is_whole(tuned):
    def state():
        reply = tuned.http.post("/v1/completions", json={"prompt": IDS, "max_tokens": 1, "stream": True})
        code = None if reply.is_success else (reply.status_code, reply.json()["error"]["code"])
        return tuned.http.get("/is_sleeping").json()["is_sleeping"], code

    before = score(tuned, "tuned"), score(tuned, None)
    tuned.post("/sleep?level=1")
    assert state() == (True, (503, "asleep")) and tuned.http.get("/health").is_success
    tuned.post("/wake_up?tags=weights")
    assert state() == (True, (503, "asleep"))
    tuned.post("/wake_up?tags=weights&tags=kv_cache")
    assert state() == (False, None) and (score(tuned, "tuned"), score(tuned, None)) == before

    tuned.post("/sleep", level=2)
    tuned.post("/wake_up")
    assert state() == (False, (503, "no_weights"))
    assert tuned.refusal("/update_weights", weight_dir="0", subset=True)["param"] == "subset"
    tuned.post("/update_weights", weight_dir="0")
    assert score(tuned, None) == before[1]
    assert tuned.refusal("/v1/completions", 404, model="tuned", prompt=IDS)
    assert tuned.refusal("/sleep", level=3)["param"] == "level"
