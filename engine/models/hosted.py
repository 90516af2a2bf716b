"""Other architectures: transformers' own model, hosted on the engine's attention, cache and matrix kernels."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace
from functools import reduce
from itertools import count
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers import AttentionInterface, AutoModelForCausalLM
from transformers.activations import NewGELUActivation
from transformers.initialization import no_init_weights
from transformers.pytorch_utils import Conv1D
from transformers.utils.logging import set_tqdm_hook

from logitd.engine.backends.base import Attention, Backend
from logitd.engine.models.base import Attend, Model
from logitd.engine.models.checkpoint import CheckpointError, without_constants, without_tied_head
from logitd.engine.models.hosted_layers import Embedding, Experts, Projection, StandIn, TanhGelu
from logitd.engine.progress import Progress

# Takes a layer's settings and its packed queries, keys and values; gives [rows, heads * head_dim].
_Hook = Callable[[Attention, Tensor], Tensor]
_building_lock = threading.Lock()


@contextmanager
def _building() -> Iterator[None]:
    """transformers patches torch while it builds a model. Two builds at once would leave the patches in for good."""
    with _building_lock:
        hook = set_tqdm_hook(lambda _, args, options: Progress(*args, **options | {"desc": "Reading weights"}))
        try:
            yield
        finally:
            set_tqdm_hook(hook)


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: None, *, logitd_attend: _Hook, **options: Any
) -> tuple[Tensor, None]:
    """The inputs are [1, heads, rows, head_dim], already rotated."""
    _, heads, rows, head_dim = query.shape
    scale = options.get("scaling") or head_dim**-0.5
    window, softcap = options.get("sliding_window") or 0, options.get("softcap") or 0.0
    qkv = torch.cat([part[0].transpose(0, 1) for part in (query, key, value)], dim=1).view(rows, -1)
    out = logitd_attend(Attention(heads, key.shape[1], head_dim, scale, window, softcap), qkv)
    return out.view(1, rows, heads, head_dim), None


AttentionInterface.register("logitd", _attention)


class _Replay(nn.Module):
    """Takes the body's place in the causal-LM wrapper, so that the wrapper's own logit transforms can run alone."""

    def __init__(self, output: Any) -> None:
        super().__init__()
        self._output = output

    def forward(self, *_: Any, inputs_embeds: Tensor, **__: Any) -> Any:
        return replace(self._output, last_hidden_state=inputs_embeds)


class HostedModel(Model):
    capturable = False
    arithmetic = (torch.__version__, torch.backends.cpu.get_cpu_capability(), transformers.__version__)

    def __init__(self, config: Any, backend: Backend, *, max_model_len: int, max_rows: int) -> None:
        self.vocab_size, self.max_model_len = config.vocab_size, max_model_len
        self._config, self._backend = config, backend
        # The large matrices are replaced before anything touches their memory.
        with _building(), no_init_weights():
            wrapper: Any = AutoModelForCausalLM.from_config(
                deepcopy(config), dtype=torch.float32, attn_implementation="logitd"
            )
        self.shapes = {name: tuple(tensor.shape) for name, tensor in wrapper.state_dict().items()}
        self._stand_ins = self._replace_heavy_modules(wrapper)
        self._wrapper, self._body = wrapper.eval().to(backend.device), wrapper.base_model
        self._head: Projection = wrapper.get_output_embeddings()
        self._small_weights: dict[str, Tensor] = wrapper.state_dict()
        self.hidden_size = self._head.layer.in_features
        self.hidden = backend.empty(max_rows, self.hidden_size, dtype=backend.activation_dtype)

        self.attention = []

        def note(layer: Attention, qkv: Tensor) -> Tensor:
            self.attention.append(layer)
            return qkv[:, : layer.heads * layer.head_dim]

        for weight in self._small_weights.values():
            weight.zero_()
        first = backend.empty(1, dtype=torch.int32).zero_()
        setattr(wrapper, wrapper.base_model_prefix, _Replay(self._run_body(first, first, note)))

    def forward(self, token_ids: Tensor, positions: Tensor, attend: Attend) -> None:
        backend, indices = self._backend, count()

        def hook(layer: Attention, qkv: Tensor) -> Tensor:
            out = backend.empty(len(qkv), layer.heads * layer.head_dim, dtype=backend.activation_dtype)
            attend(next(indices), qkv, out)
            return out

        self.hidden[: len(token_ids)] = self._run_body(token_ids, positions, hook).last_hidden_state[0]

    def project(self, hidden: Tensor, logits: Tensor) -> None:
        self._head.out = logits
        logits.copy_(self._wrapper(inputs_embeds=hidden[None].float(), use_cache=False).logits[0])

    def adapt(self, weights: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        """transformers knows each architecture's old names, and how its experts are merged."""
        weights = without_constants(weights)
        # A multimodal checkpoint is served for its text.
        text = {name.replace("language_model.", "", 1): name for name in weights if "language_model." in name}
        state = {name: weights[source] for name, source in (text or {name: name for name in weights}).items()}
        try:
            dtype = reduce(torch.promote_types, {tensor.dtype for tensor in state.values()})  # So nothing is rounded.
            with _building():
                loaded, report = type(self._wrapper).from_pretrained(
                    None, config=deepcopy(self._config), state_dict=state, dtype=dtype, output_loading_info=True
                )
        except (RuntimeError, ValueError, TypeError, AttributeError) as error:
            raise CheckpointError("the tensors' shapes or types do not fit the model") from error
        adapted = {name: tensor for name, tensor in loaded.state_dict().items() if name not in report["missing_keys"]}
        adapted |= {name: torch.empty(0) for name in report["unexpected_keys"]}  # Passed on, to be refused.
        return without_tied_head(adapted, self.shapes, self._head_name, self._embedding_name)

    def load(self, weights: Mapping[str, Tensor]) -> None:
        for name, tensor in self._small_weights.items():
            tensor.copy_(weights[name])
        for name, stand_in in self._stand_ins.items():
            stand_in.load(weights, name)

    def _run_body(self, token_ids: Tensor, positions: Tensor, attend: _Hook) -> Any:
        """The packed rows pass as one sequence; only attention knows better."""
        return self._body(token_ids[None], position_ids=positions[None].long(), use_cache=False, logitd_attend=attend)

    def _replace_heavy_modules(self, wrapper: Any) -> dict[str, StandIn]:
        backend, tied = self._backend, self._config.tie_word_embeddings
        embedding = Embedding(backend, wrapper.get_input_embeddings())
        stand_ins: dict[str, StandIn] = {}
        for name, module in wrapper.named_modules():
            if module is wrapper.get_input_embeddings():
                stand_ins[name], self._embedding_name = embedding, f"{name}.weight"
            elif module is wrapper.get_output_embeddings():
                stand_ins[name] = Projection(backend, module, embedding.table if tied else None)
                self._head_name = f"{name}.weight"
            elif isinstance(module, nn.Linear | Conv1D):
                stand_ins[name] = Projection(backend, module)
            elif isinstance(getattr(module, "gate_up_proj", None), nn.Parameter):
                stand_ins[name] = Experts(backend, module)
            elif isinstance(module, NewGELUActivation):
                stand_ins[name] = TanhGelu()
        for name, stand_in in stand_ins.items():
            wrapper.set_submodule(name, stand_in)
        if tied:
            del self.shapes[self._head_name]
        return stand_ins
