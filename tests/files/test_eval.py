"""`logitd eval` and `logitd perplexity`, against lm-eval's own `hf` back end in float32."""

import json
import shutil
from functools import cache

import lm_eval
import pytest
import torch
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager
from transformers import PreTrainedTokenizerFast

from tests.support.files import LONG, model_with_bos, model_without_bos, read_rows, write_rows
from tests.support.models import edited_model, tiny_model
from tests.support.pages import arguments

TEXTS = ["a cat and a dog sat on the", "café 東京 ", "Steps:\n\n1. Boil water.", LONG]
TASKS = {
    "choices": {"output_type": "multiple_choice", "doc_to_choice": ["mat", "banana in the city"], "doc_to_target": 0},
    "no_context": {"output_type": "loglikelihood", "doc_to_text": "", "doc_to_target": "{{text[:20]}}"},
    "rolling": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "text"},
    "generation": {
        "output_type": "generate_until",
        "doc_to_target": "text",
        "generation_kwargs": {"until": ["city"], "max_gen_toks": 8, "do_sample": False},
    },
}


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks")
    data = {"data_files": {"test": str(write_rows(folder / "texts.jsonl", [{"text": text} for text in TEXTS]))}}
    common = {"dataset_path": "json", "dataset_kwargs": data | {"cache_dir": str(folder)}, "test_split": "test"}
    for name, task in TASKS.items():
        (folder / f"{name}.yaml").write_text(json.dumps({"task": name, "doc_to_text": "text", **common, **task}))
    return folder


@pytest.fixture(autouse=True)
def quick_harness(monkeypatch):
    """lm-eval would spend seconds of each run on listing its own tasks, and the installed packages."""
    initialize = TaskManager.__init__
    monkeypatch.setattr(TaskManager, "__init__", lambda *a, **k: initialize(*a, **k | {"include_defaults": False}))
    monkeypatch.setattr("lm_eval.evaluator.add_env_info", lambda _: None)
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "true")  # It sets this, which must not outlast the test.


def hf_answers(model, tasks, names, chat=False, **options):
    options.setdefault("tokenizer", PreTrainedTokenizerFast.from_pretrained(model))
    reference = HFLM(str(model), device="cpu", dtype="float32", **options)
    loaded = TaskManager(include_path=str(tasks)).load(names)
    samples = lm_eval.evaluate(reference, loaded, apply_chat_template=chat, bootstrap_iters=0)["samples"]
    return {name: [answer for sample in samples[name] for answer in sample["filtered_resps"]] for name in names}


def assert_same_as_hf(folder, expected):
    for name, reference in expected.items():
        [file] = folder.glob(f"*/samples_{name}_*.jsonl")
        answers = [answer for sample in read_rows(file) for answer in sample["filtered_resps"]]
        if name == "generation":
            assert answers == reference and any(answers)
        else:  # lm-eval stores numbers and flags as text.
            numbers = json.loads(json.dumps(answers).replace('"', "").lower())
            torch.testing.assert_close(torch.tensor(numbers), torch.tensor(reference), atol=1e-3, rtol=0)


@pytest.fixture
def evaluate(logitd, tasks):
    flags = ["--include_path", tasks, "--output_path", "results", "--log_samples"]
    return lambda model, names, *more: logitd("eval", model, "--tasks", *names, *flags, *more)


@cache
def speaker_with_bos():
    """Random weights would write broken UTF-8, which no trained model does, and which decoders mend in several ways."""
    return edited_model(model_with_bos(), lambda weights: weights["lm_head.weight"][3:259].zero_())


@pytest.mark.parametrize("make_model", [speaker_with_bos, model_without_bos])
def test_every_kind_of_task(evaluate, tasks, tmp_path, capsys, make_model):
    assert evaluate(make_model(), TASKS, "--dtype", "float32", "--batch_size", "auto") == 0
    assert "|rolling" in capsys.readouterr().out
    assert_same_as_hf(tmp_path / "results", hf_answers(make_model(), tasks, list(TASKS)))
    [report] = (json.loads(path.read_bytes()) for path in tmp_path.glob("results/*/results_*.json"))
    assert report["config"]["model_args"] == {"pretrained": str(make_model()), "dtype": "float32"}


def test_a_chat_template_that_writes_bos(evaluate, tasks, tmp_path):
    assert evaluate(model_with_bos(), ["choices"], "--apply_chat_template") == 0
    assert_same_as_hf(tmp_path / "results", hf_answers(model_with_bos(), tasks, ["choices"], chat=True))


def test_the_arguments_of_hf(evaluate, tasks, tmp_path):
    model, names = model_without_bos(), ["choices", "rolling"]
    assert evaluate(model, names, "--model_args", f"max_length=20,tokenizer={model}") == 0
    assert_same_as_hf(tmp_path / "results", hf_answers(model, tasks, names, max_length=20, tokenizer=None))


def test_the_tokenizer_flag_gives_the_ids_of_the_files(evaluate, tasks, tmp_path):
    """Unlike `tokenizer=` in --model_args, it does not ask for AutoTokenizer, whose ids differ on one of TEXTS."""
    model = model_without_bos()
    shutil.copytree(model, bare := tmp_path / "bare", ignore=shutil.ignore_patterns("tokenizer*"))
    assert evaluate(bare, ["rolling"], "--tokenizer", model) == 0
    assert_same_as_hf(tmp_path / "results", hf_answers(model, tasks, ["rolling"]))


def test_the_guide(logitd, tasks, tmp_path):
    """The hub's data sets are out of a test's reach, so a small task takes the name of the guide's."""
    questions = write_rows(tmp_path / "sums.jsonl", [{"text": f"{n}+1="} for n in range(6)])
    task = json.loads((tasks / "choices.yaml").read_text()) | {"task": "arc_easy", "doc_to_choice": ["2", "No"]}
    task["dataset_kwargs"]["data_files"]["test"] = str(questions)
    task |= {"num_fewshot": 5, "fewshot_split": "test", "fewshot_config": {"sampler": "first_n"}}
    (tmp_path / "arc_easy.yaml").write_text(json.dumps(task))
    flags = ["--include_path", tmp_path, "--output_path", "results", "--log_samples"]
    _, *words = arguments("guides/lm-eval.md", "logitd eval")
    assert logitd("eval", tiny_model(), *words, *flags) == 0
    assert_same_as_hf(tmp_path / "results", hf_answers(tiny_model(), tmp_path, ["arc_easy"]))


def test_mistakes_get_one_line(evaluate, capsys):
    for words, cause in (
        ([["nothing"]], "nothing"),
        ([["choices"], "--model_args", "peft=x"], "peft is not a"),
        ([["choices"], "--model_args", "prefix_token_id=99999"], "prefix_token_id holds 99999"),
    ):
        assert evaluate(model_with_bos(), *words) == 1
        assert cause in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.parametrize("make_model", [model_with_bos, model_without_bos])
def test_perplexity(run, tasks, make_model):
    """Left to add BOS, `hf` puts a second one first, and scores it."""
    expected = hf_answers(make_model(), tasks, ["rolling"], add_bos_token=False)["rolling"]
    rows = run("perplexity", tasks / "texts.jsonl", model=make_model())
    assert [row["logprob"] for row in rows] == pytest.approx(expected, abs=1e-3)
