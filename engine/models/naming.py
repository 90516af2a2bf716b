"""Brings a checkpoint's tensors, or a trainer's, to the names in a spec. Nothing is read until it is asked for."""

import re
from collections.abc import Mapping
from functools import lru_cache

import torch

from logitd.engine.backends.quantization import Rows, as_floats
from logitd.engine.models.checkpoint import CheckpointError, Selection, Unread, Weights, unread
from logitd.engine.models.spec import Experts, Spec

_RENAMED = (
    # The text of a multimodal model.
    (r"^(model\.)?language_model\.lm_head\.", "lm_head."),
    (r"^(model\.)?language_model\.(model\.)?", "model."),
)
_IGNORED = (
    # Old checkpoints hold causal masks and rotary tables.
    r"\.(attn\.bias|attention\.bias|masked_bias|inv_freq|cos_cached|sin_cached)$",
    # What only pictures and sound pass through.
    r"^(model\.)?(vision_tower|visual|audio_tower|multi_modal_projector|embed_vision|embed_audio)\.",
)
_STACKED = re.compile(r"(.*\.experts)\.(gate_up|down)_proj(_bias)?")


def in_spec_names(weights: Mapping[str, Rows], spec: Spec) -> Mapping[str, Rows]:
    """Tensors that have no place in the model stay, so that they can be refused."""
    names: dict[str, str] = {}
    ignored = re.compile("|".join(_IGNORED + spec.naming.ignored))
    for source in weights:
        name = spec_name(source, spec)
        if not ignored.search(name) and names.setdefault(name, source) != source:
            raise CheckpointError(f"{source} and {names[name]} are two tensors for one place")
    renamed = Selection(weights, names)
    if spec.head.tied_to and (head := _head_name(spec)) in names and not _differ(renamed, spec):
        # A tied model's checkpoint may hold its one matrix as the embedding, as the head or as both.
        names[_embedding_name(spec)] = names.pop(head)
    experts = spec.all(Experts)
    return _Unstacked(renamed, experts[0].up.count, spec.naming.interleaved_experts) if experts else renamed


def spec_name(name: str, spec: Spec) -> str:
    for pattern, replacement in _RENAMED + spec.naming.renamed:
        name = re.sub(pattern, replacement, name)
    return name


def has_own_head(weights: Mapping[str, Rows], spec: Spec) -> bool:
    """Fine-tuning can give a model its own head and leave the config tied."""
    return _head_name(spec) in in_spec_names(weights, spec)


def _head_name(spec: Spec) -> str:
    return f"{spec.head.parts[0].name}.weight"


def _embedding_name(spec: Spec) -> str:
    return f"{spec.embedding.parts[0].name}.weight"


def _differ(weights: Mapping[str, Rows], spec: Spec) -> bool:
    embedding = _embedding_name(spec)
    return embedding in weights and not torch.equal(
        *(as_floats(weights[name]) for name in (_head_name(spec), embedding))
    )


class _Unstacked(Weights):
    """Gives each expert tensors of its own, where one tensor holds all of a layer's."""

    def __init__(self, weights: Mapping[str, Rows], count: int, interleaved: bool) -> None:
        self._weights, self._count, self._interleaved = weights, count, interleaved
        self._read = lru_cache(1)(weights.__getitem__)
        self._names: dict[str, tuple[str, int, str] | None] = {}  # A stack, an expert and a matrix of it.
        for name in weights:
            if not (found := _STACKED.fullmatch(name)):
                self._add(name, None)
                continue
            for expert in range(count):
                for matrix in found[2].split("_"):
                    own = f"{found[1]}.{expert}.{matrix}_proj.{'bias' if found[3] else 'weight'}"
                    self._add(own, (name, expert, matrix))

    def _add(self, name: str, place: tuple[str, int, str] | None) -> None:
        if self._names.setdefault(name, place) != place:
            raise CheckpointError(f"{name} is there both alone and among the other experts")

    def __getitem__(self, name: str) -> Rows:
        if (place := self._names[name]) is None:
            return self._weights[name]
        source, expert, matrix = place
        stack = as_floats(self._read(source))
        if stack.ndim != (2 if source.endswith("_bias") else 3) or len(stack) != self._count:
            raise CheckpointError(f"{source} has shape {tuple(stack.shape)}, where the model has {self._count} experts")
        rows = stack[expert].t() if self._interleaved else stack[expert]
        if matrix == "down":
            return rows
        is_up = int(matrix == "up")
        return rows[is_up::2] if self._interleaved else rows.tensor_split(2)[is_up]

    def unread(self, name: str) -> Unread | None:
        if (place := self._names[name]) is None:
            return unread(self._weights, name)
        source, expert, matrix = place
        stack = unread(self._weights, source)
        if self._interleaved or stack is None or stack.shape[:-2] != (self._count,):
            return None
        _, height, width = stack.shape
        rows = {"gate": height - height // 2, "up": height // 2, "down": height}[matrix]
        first = expert * height + (height - rows if matrix == "up" else 0)
        return Unread((rows, width), lambda start, end: stack.read(first + start, first + end))
