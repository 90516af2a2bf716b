"""The GPU benchmark's tiny mode, so that the command still works when a card turns up."""

import json

import pytest

from benchmarks import gpu
from benchmarks.gpu_workloads import WORKLOADS


def test_every_timed_row_runs_on_the_cpu(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    output = tmp_path / "results.jsonl"
    rows = ["test-float16", *(name for name in gpu.ROWS if name not in gpu.TESTS)]
    assert gpu.main(["--tiny", "--output", str(output), *rows]) == 0
    results = {record["row"]: record for record in map(json.loads, output.read_text().splitlines())}
    assert list(results) == rows
    assert all(results[name]["% of ceiling"] > 0 for name in WORKLOADS)
    assert (
        sum(value > 0 for row in rows for key, value in results[row].items() if key.startswith("% of ceiling, ")) == 21
    )
    assert all(results[f"transformers-{name}"]["logitd's lead"] > 0 for name in gpu.TARGETS)


def test_a_failed_row_is_recorded_and_the_rest_go_on(tmp_path, monkeypatch):
    monkeypatch.setitem(gpu.ROWS, "test-engine", lambda run: 1 / 0)
    output = tmp_path / "results.jsonl"
    assert gpu.main(["--tiny", "--output", str(output), "test-engine", "card"]) == 1
    failed, card = map(json.loads, output.read_text().splitlines())
    assert (failed["failed"], card["device"]) == ("ZeroDivisionError", "cpu")


@pytest.mark.parametrize(("name", "rate"), [("single", 200), ("batch", 27_000), ("score", 53_000), ("mixed", 26_000)])
def test_ceilings_on_an_h100(name, rate):
    workload = WORKLOADS[name]
    assert workload.tokens / workload.least_seconds(3e12, 800e12) == pytest.approx(rate, rel=0.04)
