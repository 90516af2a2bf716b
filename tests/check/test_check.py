"""`logitd check` passes on sound models, and fails on each kind of planted fault."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from logitd.check import ceilings, first_layers, run, speed
from logitd.cli import main
from logitd.engine.backends.cpu.backend import CpuBackend
from logitd.engine.models.families import describe
from logitd.engine.models.loading import read_config
from logitd.tokenization.loading import load_tokenizer
from tests.support.adapters import peft_model, saved
from tests.support.families import NAMES, tiny_family
from tests.support.models import SMOL
from tests.support.quantized import quantized_and_plain

ERROR = "error against transformers"


@pytest.fixture
def check(capsys, monkeypatch, tmp_path):
    monkeypatch.setattr(speed, "_LONG_ENOUGH", 0)
    monkeypatch.setattr(run, "measure_ceilings", lambda device, dtype, _: ceilings.measure_ceilings(device, dtype, 64))

    def check(model, *flags):
        model = shutil.copytree(model, tmp_path / "model")
        load_tokenizer(tmp_path, allow_missing=True).backend.save(str(model / "tokenizer.json"))  # One id per byte.
        small = ["--device", "cpu", "--max-model-len", "150", "--kv-cache-tokens", "2000"]
        status = main(["check", str(model), "--json", *small, *flags])
        report = json.loads(capsys.readouterr().out)
        assert status == (0 if report["passed"] else 1)
        return report

    return check


def failures(report):
    return [finding["name"] for finding in report["findings"] if finding["held"] is False]


@pytest.mark.parametrize("flags", [[], ["--dtype", "bfloat16"], ["--quantization", "int8"]], ids=str)
def test_a_sound_model_passes(check, flags):
    report = check(tiny_family("llama"), *flags)
    findings = {finding["name"]: finding for finding in report["findings"]}
    assert report["passed"] and sum(finding["held"] is True for finding in findings.values()) == 5
    assert 0 < findings[ERROR]["figures"]["median"] < findings[ERROR]["figures"]["median_limit"]
    assert findings["speed of one stream"]["figures"]["tokens_per_second"] > 0


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_slightly_wrong_kernel_fails(check, monkeypatch, dtype):
    def attend(self, qkv, layer, *rest, attend=CpuBackend.attend):
        attend(self, qkv, replace(layer, scale=layer.scale * 1.05), *rest)

    monkeypatch.setattr(CpuBackend, "attend", attend)
    assert failures(check(tiny_family("llama"), "--dtype", dtype)) == [ERROR]


def test_a_kernel_whose_last_bits_depend_on_the_batch_fails(check, monkeypatch):
    def norm(self, x, layer, out, norm=CpuBackend.norm, **options):
        norm(self, x, replace(layer, eps=layer.eps * (1.1 if len(x) == 1 else 1)), out, **options)

    monkeypatch.setattr(CpuBackend, "norm", norm)
    assert failures(check(tiny_family("llama"))) == ["same bits in a batch", "same bits when scored again"]


def test_a_sampler_that_ignores_top_k_fails(check, monkeypatch):
    def sample(self, logits, controls, *rest, sample=CpuBackend.sample):
        return sample(self, logits, controls._replace(top_k=torch.zeros_like(controls.top_k)), *rest)

    monkeypatch.setattr(CpuBackend, "sample", sample)
    assert failures(check(tiny_family("llama"))) == ["sampling"]


def test_a_model_that_cannot_start_still_gets_a_report(check):
    report = check(tiny_family("llama"), "--kv-cache-tokens", "20")
    assert failures(report) == ["serving the model"] and "The cache holds 20" in report["findings"][-1]["text"]


@pytest.mark.parametrize(
    "name",
    [
        name if name in ("gemma4", "gpt2") else pytest.param(name, marks=pytest.mark.slow)
        for name in NAMES
        if "-" not in name
    ],
)
def test_the_first_layers_of_every_family(check, name):
    report = check(tiny_family(name), "--layers", "1", "--dtype", "bfloat16")
    assert not failures(report) and report["findings"][0]["name"] == ERROR


def test_the_first_layers_need_not_fit_the_adapters(check):
    model = tiny_family("llama")
    report = check(model, "--layers", "1", "--lora-modules", f"a={saved(peft_model(model))}")
    assert not failures(report) and report["about"]["layers compared"] == "1 of 2"


@pytest.mark.parametrize("case", ["int4-zeros", "mxfp4"])
def test_a_quantised_checkpoint_is_compared_with_its_expanded_values(check, case):
    assert not failures(check(quantized_and_plain(case)[0], "--layers", "1"))


@pytest.mark.parametrize(("free_gib", "expected"), [(1000, 4), (30, 2)])
def test_the_first_layers_include_experts_where_memory_allows(monkeypatch, tmp_path, free_gib, expected):
    """DeepSeek-V3 has 1.9 billion weights outside its layers, 0.6 in each of the first three, and 11.5 in the next."""
    (tmp_path / "config.json").write_text('{"model_type": "deepseek_v3", "num_hidden_layers": 6}')
    config = read_config(tmp_path, "it")
    monkeypatch.setattr(first_layers, "free_memory", lambda: free_gib * 2**30 * 0.7)
    assert first_layers.layers_to_compare(describe(config, "it"), config, None) == expected


@pytest.mark.slow
def test_a_real_model_passes_from_the_command_line():
    output = subprocess.check_output([sys.executable, "-m", "logitd", "check", SMOL], text=True)
    assert "30 of 30" in output and output.endswith("All checks held.\n")
