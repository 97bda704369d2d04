"""Writes quantized checkpoints. It shares no code with the readers: it shifts where they reshape.

Each packer takes a float matrix and returns its stored tensors and the matrix that they stand for.
"""

import json
import shutil
from functools import partial
from typing import NamedTuple

import torch
from safetensors.torch import load_file, save_file


class Rounded(NamedTuple):
    values: torch.Tensor  # [outputs, inputs], unsigned.
    scales: torch.Tensor  # [outputs, groups]
    zeros: torch.Tensor  # [outputs, groups]
    groups: torch.Tensor  # [inputs]

    @property
    def dense(self):
        return (self.values - self.zeros[:, self.groups]) * self.scales.float()[:, self.groups]


def round_to_integers(weight, bits=4, group_size=32, symmetric=True, shuffle=None):
    """`shuffle` seeds the permutation of act-order."""
    inputs, top = weight.shape[1], 2**bits - 1
    groups = torch.arange(inputs) // (group_size if group_size > 0 else inputs)
    if shuffle is not None:
        groups = groups[torch.randperm(inputs, generator=torch.Generator().manual_seed(shuffle))]
    columns = [weight[:, groups == group].float() for group in range(groups.max() + 1)]
    low = torch.stack([part.amin(1).clamp(max=0) for part in columns], dim=1)
    high = torch.stack([part.amax(1).clamp(min=0) for part in columns], dim=1)
    scales = ((2 * high.maximum(-low) if symmetric else high - low) / top).half()
    zeros = torch.full_like(low, 2 ** (bits - 1)) if symmetric else (-low / scales).round()
    zeros = zeros.clamp(0, top)
    values = ((weight.float() / scales[:, groups]).round() + zeros[:, groups]).clamp(0, top)
    return Rounded(values.long(), scales, zeros.long(), groups)


def pack_rows(values, bits, order=None):
    """Field `e` of word `c` of a row holds its value `c * 32 / bits + order[e]`."""
    per_word = 32 // bits
    values = torch.nn.functional.pad(values, (0, -values.shape[1] % per_word))
    words = sum(
        values[:, place::per_word] << bits * field
        for field, place in enumerate(order or range(per_word))
    )
    return torch.where(words >= 2**31, words - 2**32, words).int()


def gptq(weight, bits=4, zero_offset=1, g_idx=True, **options):
    rounded = round_to_integers(weight, bits, **options)
    tensors = {
        "qweight": pack_rows(rounded.values, bits).T,
        "qzeros": pack_rows((rounded.zeros.T - zero_offset) % 2**bits, bits),
        "scales": rounded.scales.T,
    }
    return tensors | ({"g_idx": rounded.groups.int()} if g_idx else {}), rounded.dense


def marlin(weight, group_size=128):
    rounded = round_to_integers(weight, 4, group_size)
    outputs, inputs = weight.shape
    r, c, e = torch.meshgrid(*map(torch.arange, (inputs // 16, 2 * outputs, 8)), indexing="ij")
    t = c % 128 // 4
    k = 16 * r + 2 * (t % 4) + 8 * (e % 2) + e // 4
    n = 64 * (c // 128) + 16 * (c % 4) + t // 4 + 8 * (e // 2 % 2)
    m = torch.arange(outputs)
    if rounded.scales.shape[1] > 1:
        column = m // 64 * 64 + m % 64 // 8 + 8 * (m % 8)
    else:
        column = m // 32 * 32 + 2 * (m % 32 // 8) + m % 2 + 8 * (m % 8 // 2)
    tensors = {
        "B": pack_rows(rounded.values[n, k].flatten(1), 4),
        "s": rounded.scales[column].T,
        "workspace": torch.zeros(16, dtype=torch.int32),
    }
    return tensors, rounded.dense


def awq(weight, group_size=64):
    rounded = round_to_integers(weight, 4, group_size, symmetric=False)
    pack = partial(pack_rows, bits=4, order=(0, 2, 4, 6, 1, 3, 5, 7))
    tensors = {"qweight": pack(rounded.values.T), "qzeros": pack(rounded.zeros.T)}
    return tensors | {"scales": rounded.scales.T}, rounded.dense


def packed_integers(weight, bits=4, symmetric=True, shuffle=None, pack_zeros=True, **options):
    rounded = round_to_integers(weight, bits, symmetric=symmetric, shuffle=shuffle, **options)
    tensors = {
        "weight_packed": pack_rows(rounded.values, bits),
        "weight_scale": rounded.scales,
        "weight_shape": torch.tensor(weight.shape),
    }
    if not symmetric and not pack_zeros:
        tensors["weight_zero_point"] = (rounded.zeros - 2 ** (bits - 1)).to(torch.int8)
    elif not symmetric:
        tensors["weight_zero_point"] = pack_rows(rounded.zeros.T, bits).T
    if shuffle is not None:
        tensors["weight_g_idx"] = rounded.groups.int()
    return tensors, rounded.dense


def plain_int8(weight):
    rounded = round_to_integers(weight, 8, group_size=-1)
    tensors = {"weight": (rounded.values - 128).to(torch.int8), "weight_scale": rounded.scales}
    return tensors | {"input_scale": torch.ones(1)}, rounded.dense


def fp8(weight, block=None, scale_name="weight_scale"):
    """Without a block, one scale serves the matrix."""
    height, width = block or weight.shape
    rows = weight.float().abs().split(height)
    scales = torch.tensor([[part.max() / 448 for part in row.split(width, 1)] for row in rows])
    spread = torch.kron(scales, torch.ones(height, width))[: weight.shape[0], : weight.shape[1]]
    values = (weight.float() / spread).clamp(-448, 448).to(torch.float8_e4m3fn)
    tensors = {"weight": values, scale_name: scales if block else scales.reshape(())}
    return tensors, values.float() * spread


E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def round_to_fp4(weight, scales):
    """The packed bytes, and the values that they stand for before any scale."""
    scaled = (weight.float() / scales).nan_to_num(0, 0, 0)
    nearest = (scaled.abs()[..., None] - E2M1).abs().argmin(-1)
    codes = (nearest + 8 * (scaled < 0)).byte()
    return codes[:, 0::2] + 16 * codes[:, 1::2], E2M1[nearest] * scaled.sign()


def group_maxima(weight, size):
    return torch.stack([part.abs().amax(1) for part in weight.float().split(size, 1)], dim=1)


def mxfp4(weight, name="weight_packed"):
    exponents = (group_maxima(weight, 32) / 6).log2().ceil()
    spread = 2 ** exponents[:, torch.arange(weight.shape[1]) // 32]
    packed, values = round_to_fp4(weight, spread)
    return {name: packed, "weight_scale": (exponents + 127).byte()}, values * spread


def nvfp4(weight, modelopt=False, group_size=16):
    """ModelOpt stores the matrix's factor, and compressed-tensors its inverse."""
    inverse = 6 * 448 / weight.float().abs().max()
    scales = (group_maxima(weight, group_size) / 6 * inverse).to(torch.float8_e4m3fn)
    spread, factor = scales.float()[:, torch.arange(weight.shape[1]) // group_size], 1 / inverse
    packed, values = round_to_fp4(weight, spread * factor)
    if modelopt:
        tensors = {"weight": packed, "weight_scale_2": factor, "input_scale": torch.ones(())}
    else:
        tensors = {"weight_packed": packed, "weight_global_scale": inverse[None]}
    return tensors | {"weight_scale": scales}, values * spread * factor


def gptq_settings(bits=4, group_size=32, **more):
    settings = {"bits": bits, "group_size": group_size, "desc_act": False, "sym": True}
    return {"quant_method": "gptq"} | settings | more


def compressed_settings(layout, **weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": groups}


# Each format's `quantization_config` and packer.
FORMATS = {
    "gptq-int4": (gptq_settings(group_size=128), partial(gptq, group_size=128)),
    "gptq-int4-act-order": (
        gptq_settings(desc_act=True, sym=False),
        partial(gptq, symmetric=False, shuffle=0),
    ),
    "gptq-v2-int8": (
        gptq_settings(8, -1, sym=False, checkpoint_format="gptq_v2"),
        partial(gptq, bits=8, group_size=-1, symmetric=False, zero_offset=0),
    ),
    "marlin": (gptq_settings(group_size=128, checkpoint_format="marlin"), marlin),
    "awq": ({"quant_method": "awq", "bits": 4, "group_size": 64, "version": "GEMM"}, awq),
    "compressed-int4": (
        compressed_settings("pack-quantized", num_bits=4, type="int", group_size=32),
        partial(packed_integers, symmetric=False),
    ),
    "compressed-int8": (compressed_settings("int-quantized", num_bits=8, type="int"), plain_int8),
    "compressed-fp8": (compressed_settings("float-quantized", num_bits=8, type="float"), fp8),
    "fp8-block": (
        {"quant_method": "fp8", "weight_block_size": [128, 128]},
        partial(fp8, block=(128, 128), scale_name="weight_scale_inv"),
    ),
    "mxfp4": (compressed_settings("mxfp4-pack-quantized", num_bits=4, type="float"), mxfp4),
    "nvfp4": (
        {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16},
        partial(nvfp4, modelopt=True),
    ),
}

# Routers and gates, which published checkpoints do not quantize.
LEFT_IN_FLOATS = ("gate", "layer", "shared_expert_gate", "in_proj_a", "in_proj_b", "in_proj_ba")
LEFT_IN_FLOATS += ("router",)


def quantize_checkpoint(source, folder, settings, packer, twin=None, special=None):
    """Copy a float checkpoint with its layers' matrices packed, but for `LEFT_IN_FLOATS`.

    `twin` gets a float checkpoint of the dequantized weights. `special` maps the last part of a
    module's name to another packer, or to None to leave it in floats.
    """
    stored, dense = {}, {}
    for name, tensor in load_file(source / "model.safetensors").items():
        module, _, _ = name.rpartition(".")
        last = module.rpartition(".")[2]
        ordinary = tensor.ndim == 2 and {"layers", "h"} & set(module.split("."))
        ordinary = ordinary and last not in LEFT_IN_FLOATS
        pack = (special or {}).get(last, packer if ordinary else None)
        if pack is None or not name.endswith(".weight"):
            stored[name] = dense[name] = tensor
            continue
        transposed = last.startswith("c_")  # GPT-2
        parts, matrix = pack(tensor.T if transposed else tensor)
        stored |= {f"{module}.{part}": value for part, value in parts.items()}
        dense[name] = matrix.T if transposed else matrix

    config = json.loads((source / "config.json").read_text())
    _save(source, folder, stored, config | {"quantization_config": settings})
    if twin is not None:
        _save(source, twin, dense, config)
    return folder


def as_gpt_oss_is_published(source, folder):
    """Copy a float gpt-oss, with its experts in MXFP4 and no dtype in its config."""
    stored = load_file(source / "model.safetensors")
    for name in [name for name in stored if name.endswith("_proj")]:
        experts = [mxfp4(expert.T)[0] for expert in stored.pop(name)]
        blocks = torch.stack([expert["weight_packed"] for expert in experts])
        stored[f"{name}_blocks"] = blocks.unflatten(-1, (-1, 16))
        stored[f"{name}_scales"] = torch.stack([expert["weight_scale"] for expert in experts])
    config = json.loads((source / "config.json").read_text())
    del config["dtype"]
    kept = [
        "model.layers.*.self_attn",
        "model.layers.*.mlp.router",
        "model.embed_tokens",
        "lm_head",
    ]
    settings = {"quant_method": "mxfp4", "modules_to_not_convert": kept}
    _save(source, folder, stored, config | {"quantization_config": settings})
    return folder


def _save(source, folder, tensors, config):
    shutil.copytree(source, folder, dirs_exist_ok=True)
    tensors = {name: t.clone(memory_format=torch.contiguous_format) for name, t in tensors.items()}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
