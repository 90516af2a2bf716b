"""The space that some tokenizers put before a text. Three kinds of step can add it."""

import json
from typing import Any

import tokenizers


def set_prefix_space(backend: tokenizers.Tokenizer, wanted: bool) -> None:
    """Give the backend new steps that add the space, or none. Others that share its present steps keep them."""
    shell = tokenizers.Tokenizer(tokenizers.models.BPE())  # Steps can be written and read only inside a tokenizer.
    shell.normalizer, shell.pre_tokenizer = backend.normalizer, backend.pre_tokenizer
    description = json.loads(shell.to_str())
    normalizers, splitters = _steps(description["normalizer"]), _steps(description["pre_tokenizer"])
    for step in normalizers:
        if step["type"] == "Prepend" and not wanted:
            step.update(type="Sequence", normalizers=[])
    for step in splitters:
        if step["type"] == "Metaspace" and wanted != (step["prepend_scheme"] != "never"):
            prepended = any(normalizer["type"] == "Prepend" for normalizer in normalizers)
            step["prepend_scheme"] = "first" if wanted and not prepended else "never"
        # After another split, ByteLevel would put a space before every word.
        elif step["type"] == "ByteLevel" and (not wanted or len(splitters) == 1):
            step["add_prefix_space"] = wanted
    shell = tokenizers.Tokenizer.from_str(json.dumps(description))
    backend.normalizer, backend.pre_tokenizer = shell.normalizer, shell.pre_tokenizer


def _steps(step: dict[str, Any] | None) -> list[dict[str, Any]]:
    if step is None:
        return []
    if step["type"] != "Sequence":
        return [step]
    return [leaf for inner in step.get("normalizers") or step.get("pretokenizers", []) for leaf in _steps(inner)]
