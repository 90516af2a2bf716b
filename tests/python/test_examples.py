"""The Python blocks of each page run as written, but for the server's address and the size of the model."""

import re

import pytest
import torch

from logitd import LLM, unpack
from tests.support.models import SMOL, reference_logprobs, tiny_model
from tests.support.server import ROOT, Server


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    (checkpoints := tmp_path_factory.mktemp("work") / "checkpoints").mkdir()
    with Server(tiny_model(), "--enable-weight-updates", checkpoints) as server:
        server.folder = checkpoints.parent
        yield server


@pytest.fixture(scope="module")
def smol():
    with LLM(SMOL, max_logprobs=20) as llm:
        yield llm


def run(page, replacements):
    code = "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text("utf-8"), re.DOTALL))
    for old, new in replacements.items():
        code = code.replace(old, str(new))
    exec(compile(code, page, "exec"), names := {})
    return names


def run_with_server(page, server, model=None):
    return run(page, {"http://127.0.0.1:8000": server.url, SMOL: model or tiny_model()})


def run_in_process(page, smol, monkeypatch):
    monkeypatch.setattr("logitd.llm.LLM", lambda model, **_: {SMOL: smol}[model])
    return run(page, {})


def test_python(smol, monkeypatch):
    names = run_in_process("python.md", smol, monkeypatch)
    assert names["sample"].text.startswith(" Paris")
    assert names["sample"].logprobs.top_logprobs.shape == (4, 2)
    assert names["output"].results[0].probability > 0.9


def test_classification(smol, monkeypatch):
    names = run_in_process("guides/classification.md", smol, monkeypatch)
    assert names["positive"][0] > 0.5 > names["positive"][1]
    assert names["ranked"][0].startswith("Bees")


def test_lm_eval(server):
    names = run_with_server("guides/lm-eval.md", server)
    reply = server.post("/v1/logprobs", context=names["question"], continuations=list(names["likelihoods"]))
    assert list(names["likelihoods"].values()) == pytest.approx([result["logprob"] for result in reply["results"]])
    assert names["reply"]["usage"]["prompt_tokens_details"]["cached_tokens"] >= reply["context_tokens"]


def test_distillation(server):
    names = run_with_server("guides/distillation.md", server, tiny_model(seed=1))
    teacher = (torch.from_numpy(reference_logprobs(tiny_model(), names["ids"]))[:-1] / 2).log_softmax(-1)
    torch.testing.assert_close(names["target"], teacher.topk(64).values, atol=1e-3, rtol=0)
    own = names["own"]
    expected = (own.values.exp() * (own.values - teacher.gather(1, own.indices))).sum(1).mean()
    assert names["reverse_kl"].item() == pytest.approx(expected.item(), rel=1e-3)
    assert names["student"].lm_head.weight.grad.any()


def test_rl(server, monkeypatch):
    """This one changes the server's weights, so it comes last."""
    monkeypatch.chdir(server.folder)
    names = run_with_server("guides/rl.md", server)
    assert names["ratio"].tolist() == pytest.approx([1] * 8, abs=1e-3)
    assert names["updated"]["weight_version"] == 1
    ids = names["prompt"] + names["rollouts"][0]["token_ids"]
    reply = server.post("/v1/logprobs", continuations=[ids], logprobs_format="base64")
    served = unpack(reply)["results"][0]["logprobs"][1:]
    before, after = (
        reference_logprobs(model, ids)[range(len(ids) - 1), ids[1:]]
        for model in (tiny_model(), server.folder / "checkpoints/step-1")
    )
    assert served == pytest.approx(after, abs=1e-3)
    assert served != pytest.approx(before, abs=1e-3)
