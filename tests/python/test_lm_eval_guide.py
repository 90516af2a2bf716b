"""Real lm-eval, with the guide's arguments, against a real server. The reference is lm-eval's `hf` back end."""

import contextlib
import json
import shutil

import datasets
import lm_eval
import pytest
import tokenizers
import torch
from lm_eval.api.registry import get_model
from lm_eval.tasks import TaskManager
from lm_eval.utils import simple_parse_args_string
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.models import SMOL, locate_smol, reference_logprobs, tiny_model
from tests.support.pages import ADDRESS, arguments, blocks, run_code
from tests.support.server import Server
from tests.support.tokenizers import PIECES_VOCAB_SIZE, TEMPLATES, pieces_folder

PAGE = "guides/lm-eval.md"
SAVE_TOKENIZER, OWN_HARNESS = blocks(PAGE, "python")
CONTEXT = 96
KEY = "secret"

NUMBERED = "Steps:\n\n1. Boil water."  # AutoTokenizer and SmolLM2's tokenizer.json disagree on it.
OVERLONG = " ".join(f"a cat and {count} dogs sat in the city" for count in range(25))
TEXTS = ["a cat and a dog sat on the", "café 東京", NUMBERED, OVERLONG]
CHOICES = {"output_type": "multiple_choice", "doc_to_choice": ["mat", "banana in the city"], "doc_to_target": 0}
ROLLING = {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "text"}
GENERATION = {
    "output_type": "generate_until",
    "doc_to_target": "text",
    "generation_kwargs": {"until": ["city"], "max_gen_toks": 24, "do_sample": False},
}
each_scored_task = pytest.mark.parametrize("task", [CHOICES, ROLLING], ids=["choices", "rolling"])


class Recipe:
    """The guide's steps for another model, whose context is CONTEXT."""

    def __init__(self, model, server, folder):
        self.model, self.server, self.folder = model, server, folder
        with contextlib.chdir(folder):
            run_code(SAVE_TOKENIZER, {SMOL: model})

    def model_args(self, backend):
        words = arguments(PAGE, f"lm_eval --model {backend}")
        text = words[words.index("--model_args") + 1]
        settings = simple_parse_args_string(text.replace(ADDRESS, self.server.url).replace(SMOL, str(self.model)))
        guide_context = json.loads((locate_smol() / "config.json").read_bytes())["max_position_embeddings"]
        return settings | {"max_length": settings["max_length"] - guide_context + CONTEXT}

    def answers(self, backend, task, *, chat=False, without=(), **changes):
        """lm-eval's answer to each of its requests."""
        settings = {name: value for name, value in self.model_args(backend).items() if name not in without} | changes
        documents = datasets.DatasetDict(test=datasets.Dataset.from_dict({"text": TEXTS}))
        config = {"task": "local", "custom_dataset": lambda **_: documents, "test_split": "test", "doc_to_text": "text"}
        tasks = TaskManager(include_defaults=False).load([config | task])
        with contextlib.chdir(self.folder):
            model = get_model(backend)(device="cpu", **settings)
        # simple_evaluate would spend seconds on listing the installed packages, each time.
        report = lm_eval.evaluate(model, tasks, apply_chat_template=chat, bootstrap_iters=0)
        samples = report["samples"]["local"]
        assert len(samples) == len(TEXTS)
        return [answer for sample in samples for answer in sample["filtered_resps"]]

    def scores(self, backend, task, **options):
        """A choice's answer is its loglikelihood and whether it is greedy, which becomes 0 or 1."""
        return torch.tensor(self.answers(backend, task, **options), dtype=torch.float64)


def serve(model, **options):
    _, *flags = arguments(PAGE, "logitd serve")
    return Server(model, *flags, **options)


def assert_same(served, reference):
    torch.testing.assert_close(served, reference, atol=1e-3, rtol=0)


@pytest.fixture(scope="module")
def with_bos(tmp_path_factory):
    """Like Llama: stored in bfloat16, with a SentencePiece-style tokenizer and a template that both add BOS."""
    shutil.copytree(pieces_folder(), folder := tmp_path_factory.mktemp("with-bos") / "model")
    settings = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "chat_template": TEMPLATES["plain"]}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    random_weights = tiny_model(vocab_size=PIECES_VOCAB_SIZE, max_position_embeddings=CONTEXT)
    model = AutoModelForCausalLM.from_pretrained(random_weights, dtype=torch.bfloat16)
    # Random weights would write broken UTF-8 and ids without a token, which no trained model does.
    words = {i for piece, i in AutoTokenizer.from_pretrained(folder).get_vocab().items() if not piece.startswith("<0x")}
    model.lm_head.weight.data[[i for i in range(PIECES_VOCAB_SIZE) if i not in words]] = 0
    model.generation_config.repetition_penalty = 1.5
    model.save_pretrained(folder)
    with serve(folder) as server:
        yield Recipe(folder, server, folder.parent)


@pytest.fixture(scope="module")
def without_bos(tmp_path_factory):
    """gpt2's layers, which have no position past the context, with SmolLM2's tokenizer. Its server has a key."""
    model = tiny_model("gpt2", max_position_embeddings=CONTEXT)
    with serve(model, key=KEY) as server, pytest.MonkeyPatch.context() as patch:
        patch.setenv("OPENAI_API_KEY", KEY)
        yield Recipe(model, server, tmp_path_factory.mktemp("without-bos"))


@each_scored_task
@pytest.mark.parametrize("kind", ["with_bos", "without_bos"])
def test_scores_equal_hf(request, kind, task):
    recipe = request.getfixturevalue(kind)
    assert recipe.server.post("/tokenize", prompt=OVERLONG)["count"] > 2 * CONTEXT
    assert_same(recipe.scores("local-completions", task), recipe.scores("hf", task))


def test_generated_text_equals_hf_but_for_a_leading_space(with_bos):
    served = with_bos.answers("local-completions", GENERATION)
    assert all(served)
    assert [text.removeprefix(" ") for text in served] == with_bos.answers("hf", GENERATION, without=["max_length"])


def test_a_template_that_writes_bos_needs_add_bos_token_left_out(with_bos):
    reference = with_bos.scores("hf", CHOICES, chat=True)
    assert_same(with_bos.scores("local-completions", CHOICES, chat=True, without=["add_bos_token"]), reference)
    assert (with_bos.scores("local-completions", CHOICES, chat=True) - reference).abs().max() > 0.01


def test_the_saved_tokenizer_keeps_bos(with_bos):
    reference = with_bos.scores("hf", CHOICES, without=["tokenizer"])
    assert_same(with_bos.scores("local-completions", CHOICES), reference)


def test_the_saved_tokenizer_gives_the_files_ids(without_bos):
    expected = tokenizers.Tokenizer.from_file(str(locate_smol() / "tokenizer.json")).encode(NUMBERED).ids
    assert AutoTokenizer.from_pretrained(without_bos.folder / "tokenizer").encode(NUMBERED) == expected
    assert AutoTokenizer.from_pretrained(SMOL).encode(NUMBERED) != expected, "the guide's example is out of date"


def test_the_saved_tokenizer_keeps_special_tokens_that_only_its_class_knows(tmp_path, monkeypatch):
    """gpt2's files name no end token, and lm-eval puts it before each document that it scores whole."""
    monkeypatch.chdir(tmp_path)
    run_code(SAVE_TOKENIZER, {SMOL: "openai-community/gpt2"})
    assert AutoTokenizer.from_pretrained("tokenizer").eos_token == "<|endoftext|>"


def test_tokenising_by_the_models_name_equals_hf_without_a_tokenizer(without_bos):
    served = without_bos.scores("local-completions", CHOICES, tokenizer=str(without_bos.model))
    assert_same(served, without_bos.scores("hf", CHOICES, without=["tokenizer"]))


@each_scored_task
def test_tokenising_through_the_server_equals_hf_for_a_model_without_bos(without_bos, task):
    local_settings = ["tokenizer_backend", "tokenizer", "add_bos_token"]
    served = without_bos.scores("local-completions", task, without=local_settings, auth_token=KEY)
    assert_same(served, without_bos.scores("hf", task))


def test_tokenising_through_the_server_never_adds_bos(with_bos):
    served = with_bos.scores("local-completions", CHOICES, without=["tokenizer_backend", "tokenizer"])
    assert_same(served, with_bos.scores("hf", CHOICES, add_bos_token=False))
    assert (served - with_bos.scores("hf", CHOICES)).abs().max() > 0.01


@pytest.mark.parametrize("kind", ["with_bos", "without_bos"])
def test_the_own_harness_sums_the_choices_tokens(request, kind):
    recipe = request.getfixturevalue(kind)
    with_key = f"headers={{'authorization': 'Bearer {KEY}'}}, timeout="
    guide = run_code(OWN_HARNESS, {ADDRESS: recipe.server.url, "timeout=": with_key})
    tokenizer = AutoTokenizer.from_pretrained(recipe.folder / "tokenizer")
    start = len(tokenizer.encode(guide["question"]))
    assert len(guide["likelihoods"]) == 2
    for choice, likelihood in guide["likelihoods"].items():
        ids = tokenizer.encode(guide["question"] + choice)
        expected = reference_logprobs(recipe.model, ids)[range(start - 1, len(ids) - 1), ids[start:]].sum()
        assert likelihood == pytest.approx(expected, abs=1e-3)
    assert guide["reply"]["usage"]["prompt_tokens_details"]["cached_tokens"] >= start
