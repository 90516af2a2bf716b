"""With --url, a real server gives what a model in this process gives."""

import threading

import pytest

from logitd.batch import pipeline
from logitd.batch.models import remote
from tests.support.adapters import peft_model, saved
from tests.support.files import LONG, model_with_bos, read_rows, write_rows
from tests.support.server import Server, wait_until

KEY = "secret"
ROWS = [{"text": "a cat"}, {"text": LONG}, {"text": None}, {"text": "東 a dog"}]
CHAT = {"messages": [{"role": "user", "content": "a cat"}, {"role": "assistant", "content": "a dog"}]}
REQUESTS = [
    CHAT,
    {"id": 1, "context": "a", "continuations": [" cat", " dog"], "top_logprobs": 2, "return_entropy": True},
    {"items": [{"continuations": [[5, 6]], "logprob_token_ids": [9]}]},
    {"continuations": [[5, -1]]},
]


@pytest.fixture(scope="module")
def server():
    flags = ["--max-queued-requests", 8, "--enable-weight-updates", model_with_bos().parent]
    with Server(model_with_bos(), *flags, key=KEY) as server, pytest.MonkeyPatch.context() as patch:
        patch.setenv("LOGITD_API_KEY", KEY)
        patch.setattr(remote, "_RETRY_SECONDS", 0.01)
        yield server


@pytest.mark.parametrize("form", ["jsonl", "parquet"])
@pytest.mark.parametrize(
    "words",
    [
        ("classify", ROWS * 20, "--template", "{text}:", "--labels", "1", "10", "--chat"),
        ("perplexity", ROWS),
        ("score", [*ROWS, {"prompt": "a", "completion": " cat"}, CHAT], "--top-logprobs", 2, "--score-end-token"),
        ("score", REQUESTS),
    ],
    ids=["classify", "perplexity", "score", "requests"],
)
def test_the_output_is_the_same(run, server, words, form):
    served = run([words[0], "--url", server.url + "/v1"], *words[1:], output=f"served.{form}")
    assert repr(served) == repr(run(*words, output=f"local.{form}"))  # NaN is not equal to itself.


def test_either_side_of_a_comparison_may_be_a_server(run, server, tmp_path):
    a, b = model_with_bos(), model_with_bos(seed=1)
    expected = run(["compare", a, b], ROWS, "--html", "local.html")
    assert run(["compare", server.url, b], ROWS, "--html", "served.html") == expected
    assert run(["compare", a, b], ROWS, "--url", server.url) == expected
    assert run(["compare", b, server.url], ROWS, "--max-num-seqs", 3) == run(["compare", b, a], ROWS)
    local, served = (
        (tmp_path / name).read_text("utf-8").partition("<dl>")[2] for name in ("local.html", "served.html")
    )
    assert served == local


def test_two_adapters_of_one_server_are_compared(run, server):
    folders = {name: saved(peft_model(model_with_bos(), seed=seed)) for seed, name in enumerate(("early", "late"))}
    for name, folder in folders.items():
        server.post("/v1/load_lora_adapter", lora_name=name, lora_path=str(folder))
    served = run(["compare", *folders], ROWS, "--url", server.url, "--b-url", server.url)
    local = run(["compare", *folders.values()], ROWS)
    for row in (*served, *local):
        del row["digest"]  # It covers the models' names.
    assert served == local and served[0]["kl"] > 0


def test_mistakes_leave_no_output(refusal, server, no_model):
    command = ["perplexity", "--url", server.url]
    assert "LOGITD_API_KEY" in refusal(command, ROWS, "--api-key", "wrong")
    assert "not other" in refusal(command, ROWS, "--model", "other")
    assert "--dtype has no effect" in refusal(command, ROWS, "--dtype", "float32")
    assert "/nothing" in refusal(["perplexity", "--url", server.url + "/nothing"], ROWS)
    assert "http://" in refusal(["perplexity", "--url", f"127.0.0.1:{server.port}"], ROWS)


def test_an_adapter_that_is_unloaded_fails_the_run_and_no_row(run, server, monkeypatch, capsys):
    adapter = saved(peft_model(model_with_bos()))
    server.post("/v1/load_lora_adapter", lora_name="tuned", lora_path=str(adapter))
    command, requests = ["score", "--url", server.url, "--model", "tuned"], REQUESTS[1:2]
    own, other = run(command, [*requests, {"model": "other", **REQUESTS[1]}])
    assert own["results"] == run("score", requests, model=adapter)[0]["results"]
    assert other["error"]["param"] == "model"

    connect = remote.RemoteModel.__init__

    def connect_and_unload(*arguments):
        connect(*arguments)
        server.post("/v1/unload_lora_adapter", lora_name="tuned")

    monkeypatch.setattr(remote.RemoteModel, "__init__", connect_and_unload)
    assert run(command, requests, status=1) is None
    assert "'tuned' is not served" in capsys.readouterr().err


def test_a_server_that_changes_or_stops_fails_the_run_and_no_row(logitd, run, server, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(pipeline, "MOST_CALLS", 4)
    rows = [{"text": f"{number} a cat"} for number in range(600)]
    file, output = write_rows(tmp_path / "many.jsonl", rows), tmp_path / "out.jsonl"

    def interrupted(action):
        size = output.stat().st_size if output.exists() else 0
        thread = threading.Thread(
            target=lambda: (wait_until(lambda: output.exists() and output.stat().st_size > size), action())
        )
        thread.start()
        assert logitd("perplexity", file, "--url", server.url, "--output", output) == 1
        thread.join()
        return capsys.readouterr().err

    assert "has changed" in interrupted(lambda: server.post("/update_weights", weight_dir=str(model_with_bos(seed=1))))
    server.post("/update_weights", weight_dir=str(model_with_bos()))
    assert "no answer" in interrupted(server.process.kill)
    assert 0 < len(read_rows(output)) < len(rows)
    assert run("perplexity", file, output=output) == run("perplexity", file)
