"""Tiny quantised checkpoints, each with a twin that holds what the format's own library says that it means."""

import json
import re
import shutil
from functools import cache, partial
from types import SimpleNamespace

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationScheme
from compressed_tensors.quantization.utils import calculate_qparams
from safetensors.torch import load_file, save_file
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.support import packed
from tests.support.families import tiny_family
from tests.support.models import scratch_folder

WIDE = {"hidden_size": 128, "intermediate_size": 192}
SQUARE = {"intermediate_size": packed.WIDTH, "num_key_value_heads": 4}


def _fp8(block, weight):
    quantizer = SimpleNamespace(quantization_config=FineGrainedFP8Config(weight_block_size=block or (1, 1)))
    quantizer.quantization_config.weight_block_size = block
    tensors = Fp8Quantize(quantizer)._quantize_one("it.weight", weight)
    codes, scales = tensors.values()
    values = Fp8Dequantize(quantizer)._dequantize_one(codes, scales, torch.float32)
    if block:
        return {"weight": codes, "weight_scale_inv": scales}, values
    return {"weight": codes, "weight_scale": scales.squeeze(), "input_scale": torch.tensor(7.0)}, values


def _compressed(layout, arguments, weight):
    scheme = QuantizationScheme(targets=["Linear"], weights=arguments)
    (rows, depth), strategy = weight.shape, arguments["strategy"]
    block = {"tensor": (rows, depth), "channel": (1, depth), "group": (1, arguments.get("group_size"))}
    height, width = block.get(strategy) or arguments["block_structure"]
    blocks = weight.view(rows // height, height, depth // width, width)
    scales, zeros = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), scheme.weights)
    if strategy == "tensor":
        scales, zeros = scales.flatten(), zeros.flatten()
    compressor = BaseCompressor.get_value_from_registry(layout)
    tensors = compressor.compress({"weight": weight, "weight_scale": scales, "weight_zero_point": zeros}, scheme)
    return tensors, compressor.decompress(tensors, scheme)["weight"]


def _from_file(kind, _):
    own = {name.split("/")[1]: part for name, part in load_file(packed.FILE).items() if name.startswith(f"{kind}/")}
    return own, packed.chosen(kind)[0]


def _mxfp4(stack):
    experts, depth, rows = stack.shape
    generator = torch.Generator().manual_seed(rows)
    blocks = torch.randint(256, (experts, rows, depth // 32, 16), dtype=torch.uint8, generator=generator)
    scales = torch.randint(120, 124, blocks.shape[:3], dtype=torch.uint8, generator=generator)
    return {"_blocks": blocks, "_scales": scales}, convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)


def _compressed_case(family, layout, **arguments):
    groups = {"group_0": {"targets": ["Linear"], "weights": arguments}}
    settings = {"quant_method": "compressed-tensors", "format": layout, "config_groups": groups}
    return family, WIDE, settings, partial(_compressed, layout, arguments)


def _packed_case(kind, family="llama"):
    bits, size, *_ = packed.KINDS[kind]
    settings = {"quant_method": kind.split("-")[0], "bits": bits, "group_size": size}
    return family, SQUARE, settings, partial(_from_file, kind)


_FLOAT8, _INT8, _INT4 = {"num_bits": 8, "type": "float"}, {"num_bits": 8}, {"num_bits": 4, "strategy": "group"}
_BLOCKS = {"quant_method": "fp8", "weight_block_size": [8, 64]}
# The family and its sizes, the quantization_config, and what turns a matrix into its tensors and their meaning.
CASES = {
    "fp8-block": ("qwen3_moe", {**WIDE, "moe_intermediate_size": 64}, _BLOCKS, partial(_fp8, (8, 64))),
    "fp8-latent": (
        "deepseek_v3",
        {**WIDE, "moe_intermediate_size": 64, "q_lora_rank": 64, "kv_lora_rank": 64, "v_head_dim": 16},
        _BLOCKS,
        partial(_fp8, (8, 64)),
    ),
    "fp8-tensor": ("ernie4_5", {}, {"quant_method": "fp8"}, partial(_fp8, None)),
    "fp8-channel": _compressed_case("gemma3", "float-quantized", **_FLOAT8, strategy="channel"),
    "fp8-compressed-block": _compressed_case(
        "llama", "float-quantized", **_FLOAT8, strategy="block", block_structure=[32, 64]
    ),
    "int8-channel": _compressed_case("llama", "int-quantized", **_INT8, strategy="channel"),
    "int8-tensor": _compressed_case("llama", "int-quantized", **_INT8, strategy="tensor"),
    "int8-packed": _compressed_case("qwen2", "pack-quantized", **_INT8, strategy="group", group_size=64),
    "int4": _compressed_case("llama", "pack-quantized", **_INT4, group_size=64),
    "int4-zeros": _compressed_case("mixtral", "pack-quantized", **_INT4, group_size=32, symmetric=False),
    **{kind: _packed_case(kind) for kind in packed.KINDS},
    "mxfp4": ("gpt_oss", {"intermediate_size": 96}, {"quant_method": "mxfp4"}, _mxfp4),
}


@cache
def quantized_and_plain(case, seed=0):
    family, sizes, settings, convert = CASES[case]
    source, coded, plain = tiny_family(family, seed=seed, **sizes), {}, {}
    pattern = r"(.*experts\..*_proj)" if case == "mxfp4" else r"((?!.*vision).*(?:_proj|_mqa|\.w\d)\.)weight"
    for name, tensor in load_file(source / "model.safetensors").items():
        if found := re.fullmatch(pattern, name):
            tensors, plain[name] = convert(tensor)
            coded |= {found[1] + suffix: part.clone() for suffix, part in tensors.items()}
        else:
            coded[name] = plain[name] = tensor
    return _saved(source, coded, {"quantization_config": settings}), _saved(source, plain, {})


def _saved(source, weights, more_config):
    folder = shutil.copytree(source, scratch_folder("quantized"), dirs_exist_ok=True)
    save_file({name: tensor.contiguous() for name, tensor in weights.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(json.loads((source / "config.json").read_text()) | more_config))
    return folder
