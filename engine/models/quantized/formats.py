"""One reader for each file format. Each lists a checkpoint's quantised matrices, by their plain names."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from logitd.engine.backends.quantization import FLOAT4, FLOAT8, INT4, INT8, nibbles
from logitd.engine.models.checkpoint import CheckpointError, Safetensors
from logitd.engine.models.quantized.coded import Coded
from logitd.engine.sizes import ceildiv

Settings = dict[str, Any]  # A config's `quantization_config`.


class Entry(NamedTuple):
    name: str
    sources: list[str]  # The tensors that it stands for. Some may be absent.
    describe: Callable[[], Coded]


def entries(files: Safetensors, settings: Settings) -> Iterator[Entry]:
    if (method := str(settings.get("quant_method"))) not in _READERS:
        raise CheckpointError(f"its quant_method is {method!r}, and these can be read: {', '.join(_READERS)}")
    return _READERS[method](files, settings)


def _require(settings: Settings, key: str, *allowed: object) -> Any:
    """The first of them is the default."""
    value = settings.get(key) or allowed[0]
    if (value := value.lower() if isinstance(value, str) else value) not in allowed:
        raise CheckpointError(f"its quantization_config sets {key} to {value!r}, which is not supported")
    return value


def _modules(files: Safetensors, marker: str, others: str, describe: Callable[[str], Coded]) -> Iterator[Entry]:
    """Those that have a tensor called `marker`."""
    for module, _, last in (name.rpartition(".") for name in files):
        if last == marker:
            sources = [f"{module}.{part}" for part in (marker, *others.split())]
            yield Entry(f"{module}.weight", sources, partial(describe, module))


def _unpacked(words: Tensor, bits: int) -> Tensor:
    """The codes in the last dimension's int32s, lowest first."""
    if words.dtype != torch.int32:
        raise ValueError(f"its packed codes are {words.dtype}, not int32")
    return nibbles(words) if bits == 4 else words.flatten().view(torch.uint8).view(len(words), -1)


def _block(shape: tuple[int, int], scales: Tensor, sizes: list[tuple[int, int]]) -> tuple[tuple[int, int], Tensor]:
    """The block that each scale serves: one of the config's sizes, a row, or all. And the scales as a grid."""
    if scales.dtype.itemsize == 1 and not scales.is_floating_point():
        raise ValueError(f"its scales are {scales.dtype}")
    grid = scales.reshape(-1, 1) if scales.ndim < 2 else scales
    fitting = {size for size in sizes if tuple(map(ceildiv, shape, size)) == grid.shape}
    if len(fitting) > 1 and grid.numel() > 1:
        raise ValueError(f"its scales fit several of the config's block sizes: {sorted(fitting)}")
    return next(iter(fitting), shape if grid.numel() == 1 else (1, shape[1])), grid


def _bytes(files: Safetensors, sizes: list[tuple[int, int]], scale_name: str, module: str) -> Coded:
    """A matrix of plain int8 or float8."""
    kind, shape = files.header(f"{module}.weight")
    if kind not in ("I8", "F8_E4M3") or len(shape) != 2:
        raise ValueError(f"it has a scale, but is {kind} of shape {shape}")
    block, scales = _block(shape, files[f"{module}.{scale_name}"], sizes)
    zeros = files.get(f"{module}.weight_zero_point")
    return Coded(
        INT8 if kind == "I8" else FLOAT8,
        shape,
        lambda *run: files.rows(f"{module}.weight", *run).view(torch.uint8),
        block,
        scales,
        None if zeros is None else zeros.float().view(scales.shape),
        files.get(f"{module}.weight_g_idx"),
    )


def _fp8(files: Safetensors, settings: Settings) -> Iterator[Entry]:
    sizes = [tuple(size)] if (size := settings.get("weight_block_size")) else []
    for scale_name in ("weight_scale", "weight_scale_inv"):  # In spite of its name, the second multiplies too.
        yield from _modules(files, scale_name, "weight", partial(_bytes, files, sizes, scale_name))


def _compressed_tensors(files: Safetensors, settings: Settings) -> Iterator[Entry]:
    formats = ("dense", "pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mixed-precision")
    _require(settings, "transform_config", None)
    _require(settings.get("sparsity_config") or {}, "format", "dense")
    sizes = []
    for scheme in (settings, *settings.get("config_groups", {}).values()):
        _require(scheme, "format", *formats)
        weights = scheme.get("weights") or {}
        _require(weights, "num_bits", 8, 4)
        if _require(weights, "strategy", "tensor", "channel", "group", "block") == "group":
            sizes.append((1, weights["group_size"]))
        elif weights.get("strategy") == "block":
            sizes.append(tuple(weights["block_structure"]))

    def describe(module: str) -> Coded:
        if f"{module}.weight_packed" not in files:
            return _bytes(files, sizes, "weight_scale", module)
        rows, depth = files[f"{module}.weight_shape"].tolist()
        if len(stored := files.header(f"{module}.weight_packed")[1]) != 2 or stored[0] != rows:
            raise ValueError(f"its codes have shape {stored}, where it has {rows} rows")
        bits = 4 if stored[1] == ceildiv(depth, 8) else 8
        block, scales = _block((rows, depth), files[f"{module}.weight_scale"], sizes)
        zeros = torch.full(scales.shape, 1 << bits - 1)
        if (packed := files.get(f"{module}.weight_zero_point")) is not None:
            zeros = _unpacked(packed.T, bits)[:, : len(scales)].T if packed.dtype == torch.int32 else zeros + packed
        return _unsigned(
            bits,
            (rows, depth),
            lambda *run: _unpacked(files.rows(f"{module}.weight_packed", *run), bits)[:, :depth],
            block,
            scales,
            zeros,
            files.get(f"{module}.weight_g_idx"),
        )

    return _modules(files, "weight_scale", "weight weight_packed weight_shape weight_zero_point weight_g_idx", describe)


def _unsigned(
    bits: int,
    shape: tuple[int, int],
    read_codes: Callable[[int, int], Tensor],
    block: tuple[int, int],
    scales: Tensor,
    zeros: Tensor,
    groups: Tensor | None = None,
) -> Coded:
    """Codes and zero points count from 0. Eight-bit ones become signed, so that the usual zero point is 0."""
    if bits == 4:
        return Coded(INT4, shape, read_codes, block, scales, zeros, groups)
    return Coded(INT8, shape, lambda *run: read_codes(*run) ^ 0x80, block, scales, zeros.int() - 128, groups)


def _gptq(files: Safetensors, settings: Settings) -> Iterator[Entry]:
    """All is stored transposed. Codes are packed along the inputs, and zero points along the outputs."""
    bits = _require(settings, "bits", 4, 8)
    layouts = {_require(settings, key, None, "gptq", "gptq_v2") for key in ("checkpoint_format", "format")}
    _require(settings, "is_marlin_format", False)
    if any(not modules.startswith("-:") for modules in settings.get("dynamic") or ()):  # That prefix only leaves out.
        raise CheckpointError("its quantization_config has other settings for some modules, under dynamic")

    def describe(module: str) -> Coded:
        words, rows = files.header(f"{module}.qweight")[1]
        shape, zeros = (rows, words * 32 // bits), _unpacked(files[f"{module}.qzeros"], bits).T
        if "gptq_v2" not in layouts:
            zeros = (zeros + 1) & (1 << bits) - 1  # The first version stores one less.
        return _unsigned(
            bits,
            shape,
            lambda start, end: _unpacked(files[f"{module}.qweight"].T[start:end], bits),
            _group(settings, shape),
            files[f"{module}.scales"].T,
            zeros,
            files.get(f"{module}.g_idx"),
        )

    return _modules(files, "qweight", "qzeros scales g_idx", describe)


def _awq(files: Safetensors, settings: Settings) -> Iterator[Entry]:
    """All is stored transposed, and packed along the outputs: of each eight, the even ones and then the odd."""
    _require(settings, "bits", 4)
    if settings.get("backend") == "llm-awq":
        raise CheckpointError("its quantization_config sets backend to 'llm-awq', which is not supported")
    for key in ("version", "format"):
        _require(settings, key, "gemm")

    def read(name: str) -> Tensor:
        return torch.unflatten(_unpacked(files[name], 4), 1, (-1, 2, 4)).transpose(2, 3).flatten(1).T

    def describe(module: str) -> Coded:
        depth, words = files.header(f"{module}.qweight")[1]
        shape, scales, zeros = (8 * words, depth), files[f"{module}.scales"].T, read(f"{module}.qzeros")
        block = _group(settings, shape)
        return Coded(INT4, shape, lambda start, end: read(f"{module}.qweight")[start:end], block, scales, zeros)

    return _modules(files, "qweight", "qzeros scales", describe)


def _group(settings: Settings, shape: tuple[int, int]) -> tuple[int, int]:
    size = settings.get("group_size", 128)
    return 1, size if size > 0 else shape[1]


def _mxfp4(files: Safetensors, _: Settings) -> Iterator[Entry]:
    """One tensor holds all of a layer's experts, with gate and up rows in turn. A scale is a biased power of two."""

    def describe(stack: str, expert: int, rows: slice) -> Coded:
        exponents = files.member(f"{stack}_scales", expert)[rows]
        if exponents.dtype != torch.uint8:
            raise ValueError(f"its scales are {exponents.dtype}, not uint8")
        shape, scales = (len(exponents), 32 * exponents.shape[1]), (exponents.int() << 23).view(torch.float32)
        blocks, (_, height, groups) = f"{stack}_blocks", files.header(f"{stack}_scales")[1]
        if (stored := files.header(blocks)[1])[1:] != (height, groups, 16):
            raise ValueError(f"its codes have shape {stored}, which does not fit its scales")

        def read_codes(start: int, end: int) -> Tensor:
            run = ((expert * height + row * (rows.step or 1)) * groups for row in (start, end))
            return nibbles(files.rows(blocks, *run)).view(-1, shape[1])[rows]

        return Coded(FLOAT4, shape, read_codes, (1, 32), scales)

    parts = {"gate_up_proj_blocks": {"gate": slice(0, None, 2), "up": slice(1, None, 2)}}
    parts["down_proj_blocks"] = {"down": slice(None)}
    for name in files:
        experts, _dot, last = name.rpartition(".")
        stack = name.removesuffix("_blocks")
        for matrix, rows in parts.get(last, {}).items():
            for expert in range(files.header(name)[1][0]):
                own = f"{experts}.{expert}.{matrix}_proj.weight"
                yield Entry(own, [name, f"{stack}_scales"], partial(describe, stack, expert, rows))


_READERS: dict[str, Callable[[Safetensors, Settings], Iterator[Entry]]] = {
    "awq": _awq,
    "compressed-tensors": _compressed_tensors,
    "fbgemm_fp8": _fp8,
    "fp8": _fp8,
    "gptq": _gptq,
    "mxfp4": _mxfp4,
}
