"""Cuts a model down to its first layers, where transformers could not run all of it in float32."""

import json
import re
from copy import deepcopy
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

from safetensors.torch import save_file

from logitd.engine.backends.cpu.resources import free_memory
from logitd.engine.models.checkpoint import Safetensors
from logitd.engine.models.families import FAMILIES
from logitd.engine.models.naming import spec_name
from logitd.engine.models.spec import Heads, Matrix, Spec
from logitd.errors import StartupError

_QUICK_WEIGHTS = 3 << 30  # A few cores run so many in about a minute.
_BYTES_PER_WEIGHT = 7  # In float32, and the checkpoint's own while transformers converts them.


def layers_to_compare(spec: Spec, config: Any, wanted: int | None) -> int:
    """As many as are quick, and more if memory allows and it takes more to have every kind of layer."""
    total = len(spec.layers)
    if wanted and wanted >= total:
        return total
    # Some families require a certain kind of last layer, and logitd one that attends.
    types = getattr(config, "layer_types", None) or [None] * total
    cuts = [n for n in range(1, total + 1) if types[n - 1] == types[-1] and _first(spec, n).all(Heads)]
    if wanted:
        return next(n for n in cuts if n >= wanted)
    weights = {n: _first(spec, n).weight_count for n in cuts}
    if not (fitting := [n for n in cuts if weights[n] * _BYTES_PER_WEIGHT <= free_memory()]):
        needed = weights[cuts[0]] * _BYTES_PER_WEIGHT / 2**30
        raise StartupError(f"transformers needs about {needed:.0f} GiB of host memory for even the first layers.")
    varied = next((n for n in fitting if _kinds(_first(spec, n)) == _kinds(spec)), fitting[-1])
    return max(n for n in fitting if n <= varied or weights[n] <= _QUICK_WEIGHTS)


def _first(spec: Spec, layers: int) -> Spec:
    return replace(spec, layers=spec.layers[:layers])


def _kinds(spec: Spec) -> set[object]:
    return {*map(type, spec.all(object)), *(heads.window for heads in spec.all(Heads))}


def write_first_layers(source: Path, spec: Spec, config: Any, layers: int, target: Path) -> None:
    """Make `target` a checkpoint in the format of `source`, quantised or not, with a file for each tensor."""
    for path in source.iterdir():
        if path.is_file() and path.name != "config.json" and ".safetensors" not in path.name:
            (target / path.name).symlink_to(path.resolve())
    whole = json.loads((source / "config.json").read_bytes())
    (target / "config.json").write_text(json.dumps(_cut_config(whole, config, layers)))

    numbered = re.compile(rf"{re.escape(FAMILIES[config.model_type].layers_name)}\.(\d+)\.")
    # These have rows or columns for every layer.
    shared = spec.layer_embeddings
    axes: dict[Matrix, int] = {shared.table: 1, shared.projection: 0} if shared else {}
    axis_of = {f"{matrix.parts[0].name}.weight": axis for matrix, axis in axes.items()}
    files, places, numbers = Safetensors(source), {}, count()
    for name in files:
        if (found := numbered.match(own := spec_name(name, spec))) and int(found[1]) >= layers:
            continue
        tensor = files[name]
        if (axis := axis_of.get(own)) is not None:
            tensor = tensor.narrow(axis, 0, tensor.shape[axis] // len(spec.layers) * layers).contiguous()
        places[name] = f"model-{next(numbers):05}.safetensors"
        save_file({name: tensor}, target / places[name], {"format": "pt"})
    (target / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))


def _cut_config(whole: dict[str, Any], config: Any, layers: int) -> dict[str, Any]:
    cut, total = deepcopy(whole), config.num_hidden_layers
    text = cut.get("text_config") or cut
    text[config.attribute_map.get("num_hidden_layers", "num_hidden_layers")] = layers
    for key, value in config.to_dict().items():
        if key.endswith(("layer_types", "no_rope_layers")) and value:
            text[key] = value[:layers]
    if sharing := getattr(config, "num_kv_shared_layers", 0):
        text["num_kv_shared_layers"] = max(0, sharing - (total - layers))
    if overrides := text.get("per_layer_config"):
        text["per_layer_config"] = {index: own for index, own in overrides.items() if int(index) < layers}
    return cut
