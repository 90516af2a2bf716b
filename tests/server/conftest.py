"""The servers that the tests share. A test leaves its server idle and unpaused."""

import json
import shutil

import pytest
from tokenizers import Tokenizer, decoders, models, normalizers, processors

from tests.support.models import SMOL, tiny_model
from tests.support.server import FAULTS, Server
from tests.support.tokenizers import PIECES_VOCAB_SIZE, TEMPLATES, pieces_folder


@pytest.fixture(scope="session")
def log_dir(tmp_path_factory):
    return tmp_path_factory.mktemp("logs")


@pytest.fixture(scope="session")
def server(log_dir):
    """A tiny Llama with SmolLM2's tokenizer, on default flags apart from the logs."""
    with Server(tiny_model(), "--log-requests", "--log-dir", log_dir) as server:
        yield server


@pytest.fixture(scope="session")
def smol():
    with Server(SMOL) as server:
        yield server


@pytest.fixture(scope="session")
def thinker(tmp_path_factory):
    """A random model with a SentencePiece-style tokenizer, whose template knows reasoning and Hermes calls."""
    folder = tmp_path_factory.mktemp("thinker")
    for source in (tiny_model(vocab_size=PIECES_VOCAB_SIZE), pieces_folder()):
        shutil.copytree(source, folder, dirs_exist_ok=True)
    shows_earlier_reasoning = TEMPLATES["thinking"].replace("{% else %}", "{% else %}{{ m.reasoning }}")
    (folder / "chat_template.jinja").write_text(shows_earlier_reasoning)
    with Server(folder) as server:
        yield server


@pytest.fixture(scope="session")
def checkpoints(tmp_path_factory):
    """Folders `0` and `1`: one small model with two sets of weights.

    Its tokenizer is in SentencePiece's style and has 263 ids, its head has 320, and its own settings say top_k 1.
    """
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a"]
    vocabulary = {piece: token for token, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [("▁", "a")], unk_token="<unk>", byte_fallback=True))
    tokenizer.add_special_tokens(pieces[:3])
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    )
    template = "{{ bos_token }}{% for message in messages %}{{ message.content }}{% endfor %}"
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    root = tmp_path_factory.mktemp("checkpoints")
    for seed in (0, 1):
        folder = shutil.copytree(tiny_model(seed=seed, vocab_size=320), root / str(seed))
        tokenizer.save(str(folder / "tokenizer.json"))
        (folder / "tokenizer_config.json").write_text(json.dumps({**settings, "chat_template": template}))
        (folder / "generation_config.json").write_text(json.dumps({"do_sample": True, "top_k": 1}))
    return root


@pytest.fixture(scope="session")
def guarded(checkpoints):
    """The small model behind two keys and tight limits, with weight updates, planted faults and no request logs."""
    flags = (
        *("--api-key", "first-key", "--api-key", "second-key"),
        *("--allowed-origins", "https://app.example", "--served-model-name", "small"),
        *("--max-body-mib", 1, "--max-queued-requests", 3, "--max-result-memory-mib", 24, "--client-timeout", 1),
        *("--enable-weight-updates", checkpoints),
    )
    with Server(checkpoints / "0", *flags, key="first-key", program=FAULTS) as server:
        yield server
