"""Keeps what all of a head's keys have in common out of the 16-bit cache.

In some models that common part is hundreds of times the size of what tells the keys apart, and rounding would lose
the rest. Softmax ignores a vector that is taken off every key, so each head gets one, measured when weights load.
"""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from logitd.engine.backends.base import Backend
from logitd.engine.backends.layers import Attention, Batch
from logitd.engine.backends.reference import placed
from logitd.engine.models.decoder import FEWEST_ROWS, Decoder


def with_key_offsets(layers: list[Attention], backend: Backend) -> list[Attention]:
    """In float32 there is nothing to gain."""
    return [
        replace(layer, key_offset=backend.empty(layer.kv_heads, layer.head_dim).zero_())
        if _may_shift(layer) and backend.dtype != torch.float32
        else layer
        for layer in layers
    ]


def _may_shift(layer: Attention) -> bool:
    """Under a soft cap or beside a sink, scores are not free to shift. A latent key is a value too."""
    return not (layer.softcap or layer.latent) and layer.sinks is None and layer.keys_from is None


def measure_key_offsets(model: Decoder, layers: list[Attention], backend: Backend) -> None:
    """Set each offset to the mean key of one fixed sequence, so that it depends on the weights alone."""
    if all(layer.key_offset is None for layer in layers):
        return
    places = np.arange(FEWEST_ROWS, dtype=np.int32)
    token_ids, positions, zeros = map(backend.upload, (places * 61 % model.vocab_size, places, 0 * places))
    batch = Batch(token_ids, positions, positions, zeros, positions, zeros + 1, positions[None])
    caches = backend.new_caches(FEWEST_ROWS, layers)

    def attend(index: int, qkv: Tensor, out: Tensor) -> None:
        layer = layers[index]
        if layer.key_offset is not None:
            keys = qkv.double().unflatten(1, (-1, layer.head_dim))[:, layer.heads : layer.heads + layer.kv_heads]
            # The coarse rounding hides any difference in how a device sums the mean.
            layer.key_offset.copy_(placed(keys, layer.key_norm, layer, positions).mean(0).bfloat16())
        backend.attend(qkv, layer, caches[index], batch, out)

    model.forward(token_ids, positions, attend)
