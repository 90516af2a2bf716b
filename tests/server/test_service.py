"""The service routes, the logs, the metrics and the OpenAPI document."""

import json
import re
import subprocess
import sys
import uuid

import pytest

from logitd.frontend.params import SamplingParams
from logitd.server import schemas
from logitd.server.bodies import CompletionBody
from logitd.server.logs import Logs
from logitd.server.replies import CompletionReply
from logitd.server.settings import ServerSettings
from tests.support.llm import tiny_llm
from tests.support.models import tiny_model
from tests.support.server import wait_until

HELLO = [{"role": "user", "content": "你好"}]


def records(server, path, **body):
    """Send a request, and return its id and its lines of the request log."""
    name = uuid.uuid4().hex
    reply = server.http.post(path, content=json.dumps(body), headers={"x-request-id": name})
    assert reply.headers["x-request-id"] == name
    wait_until(lambda: re.search(f'finished request_id="{name}".*\n', server.log))
    return name, [line for line in server.log.splitlines() if name in line]


def test_models_and_tokenizer_routes(server):
    [model] = server.openai.models.list().data
    assert (model.id, model.root, model.max_model_len) == (str(tiny_model()), str(tiny_model()), 8192)
    tokenized = server.post("/tokenize", prompt="The sky")
    assert tokenized == {"count": 2, "max_model_len": 8192, "tokens": [504, 6376], "token_strs": ["The", " sky"]}
    assert server.post("/detokenize", tokens=[504, 6376, 2]) == {"prompt": "The sky<|im_end|>"}
    chat = server.chat(HELLO, max_tokens=0, return_token_ids=True)
    assert server.post("/tokenize", messages=HELLO)["tokens"] == chat["prompt_token_ids"]
    info = server.http.get("/tokenizer_info").json()
    assert info["eos_token"] == "<|im_end|>" and "<|im_start|>" in info["chat_template"]


def test_a_conversation_longer_than_the_context_can_be_counted(server):
    reply = server.post("/tokenize", messages=[{"role": "user", "content": "word " * 9000}])
    assert reply["count"] > 9000 > reply["max_model_len"]


def test_both_records_show_the_input_as_readable_text_on_one_line(server):
    ids = server.post("/tokenize", prompt="你好")["tokens"]
    for path, body in (("/v1/chat/completions", {"messages": HELLO}), ("/v1/completions", {"prompt": ids})):
        _, (received, finished) = records(server, path, **body, max_tokens=2, prompt_logprobs=1)
        assert " received " in received and "你好" in received
        assert "你好" in finished and "status=200" in finished and "output=" in finished and "rank" not in finished
    _, (received, _) = records(server, "/v1/completions", prompt="a\r\n\x1b[2J\x85\u2028b", max_tokens=0)
    assert received.endswith(r'input="a\r\n\u001b[2J\u0085\u2028b"')


def test_a_refused_request_is_logged_too(server):
    _, (_, finished) = records(server, "/v1/completions", prompt="a", n=0)
    assert "status=400" in finished and 'error="n"' in finished


@pytest.mark.parametrize("level", range(4))
def test_log_levels_in_json(level, capsys):
    logs = Logs(ServerSettings(log_requests=True, log_requests_level=level, log_requests_format="json"))
    body = CompletionBody(prompt="start" + " international" * 400 + " end", temperature=0.5, user="someone")
    generation = tiny_llm()._frontend.complete(body.prompt, SamplingParams())
    capsys.readouterr()
    logs.record("received", logs.request_fields(CompletionReply(generation, body, body, table=None)))
    record = json.loads(capsys.readouterr().err)
    assert record["prompt_tokens"] == 402
    assert record.get("params") == ({"temperature": 0.5} if level else None)
    assert ("input" in record, record.get("input") == body.prompt) == (level >= 2, level == 3)
    if level == 2:
        assert re.fullmatch(r"start.{1019} \.\.\.\[3561 characters cut\]\.\.\. .{1020} end", record["input"])


def test_trace_log_has_each_event_and_no_text(server, log_dir):
    name, _ = records(server, "/v1/completions", prompt="private words", max_tokens=2)
    text = wait_until(lambda: (text := (log_dir / "trace.log").read_text()).count(name) == 5 and text)
    lines = [json.loads(line) for line in text.splitlines() if name in line]
    assert [line["event"] for line in lines] == ["received", "queued", "scheduled", "first_token", "finished"]
    times = [line["time"] for line in lines]
    assert times == sorted(times) and re.search(r"\.\d{3}\+", times[0]) and "private" not in text


def test_without_the_flag_no_text_and_no_key_is_logged(guarded):
    for _ in range(2):
        guarded.complete("private words", not_a_field="private too")
    guarded.refusal("/v1/completions", prompt="private", temperature="private")
    assert guarded.log.count("not_a_field") == 1
    assert "private" not in guarded.log and guarded.key not in guarded.log


def test_metrics_count_a_request(server):
    server.wait_until_idle()
    before = server.metrics()
    for _ in range(2):
        server.complete([11] * 20, max_tokens=5, ignore_eos=True)
    server.wait_until_idle()
    gain = {name: value - before.get(name, 0) for name, value in server.metrics().items()}
    assert (gain["prompt_tokens_total"], gain["generated_tokens_total"], gain["preemptions_total"]) == (40, 10, 0)
    assert gain["time_to_first_token_seconds_count"] == gain["request_queue_time_seconds_count"] == 2
    assert gain["inter_token_latency_seconds_count"] == 8 and gain["cached_prompt_tokens_total"] >= 19
    assert gain['requests_total{route="/v1/completions",status="200"}'] == 2
    assert server.metrics()["prefix_cache_hit_ratio"] > 0


@pytest.mark.parametrize("form", ["json", "base64"])
def test_full_replies_have_the_documented_fields_and_no_others(server, form):
    options = {"logprobs_format": form, "return_entropy": True}
    sampling = {"max_tokens": 2, "prompt_logprobs": 1, **options}
    openai = {"return_token_ids": True, **sampling}
    item = {"continuations": ["a b"], "logprob_token_ids": [5]}
    for schema, reply in (
        (schemas.Completion, server.complete("a b", echo=True, logprobs=1, **openai)),
        (schemas.ChatCompletion, server.chat("a", logprobs=True, top_logprobs=1, **openai)),
        (schemas.Generated, server.post("/inference/v1/generate", token_ids=[5, 6], sampling_params=sampling)),
        (schemas.Scores, server.post("/v1/logprobs", **item, top_logprobs=1, **options)),
        (schemas.Scores, server.post("/v1/logprobs", items=[item], **options)),
    ):
        assert schema.model_validate(reply, strict=True).model_dump(exclude_unset=True) == reply


def test_schemathesis_finds_no_server_error_and_no_undocumented_reply(guarded, tmp_path):
    command = [
        *(sys.executable, "-c", "from schemathesis.cli import schemathesis; schemathesis()"),
        *("run", f"{guarded.url}/openapi.json", "--header", f"Authorization: Bearer {guarded.key}"),
        *("--checks", "not_a_server_error,status_code_conformance,response_schema_conformance"),
        *("--phases", "examples,fuzzing", "--max-examples", "15", "--seed", "0", "--suppress-health-check", "all"),
        *("--exclude-path", "/pause", "--exclude-path", "/sleep"),  # They would stop every later request.
    ]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    guarded.wait_until_idle()
