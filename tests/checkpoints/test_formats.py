"""Quantized checkpoints unpack to exactly the weights that were packed."""

import json
import random
from contextlib import closing
from functools import partial

import pytest
import torch
from safetensors.torch import load_file
from transformers import AwqConfig, FineGrainedFP8Config, GPTQConfig, Mxfp4Config

from surefoot.checkpoints import open_checkpoint
from surefoot.checkpoints.formats import declared_format
from surefoot.checkpoints.formats.module import assemble
from surefoot.checkpoints.fusing import fuse
from surefoot.checkpoints.weights import StoredWeights
from surefoot.core.errors import CheckpointError
from tests import tiny
from tests.checkpoints import packers
from tests.checkpoints.packers import compressed_settings, gptq, gptq_settings, quantize_checkpoint
from tests.models.helpers import (
    DEVICES,
    copy,
    dense,
    distance,
    divergence,
    edit_tensors,
    load,
    logprobs,
    transformers_logprobs,
)


def gptq_with_zeros_of_zero(weight, borrow=False):
    """Every third output has only positive weights, so "less one" wraps its zero point around."""
    weight = weight.clone()
    weight[::3] = weight[::3].abs() / 4
    tensors, matrix = gptq(weight, symmetric=False, zero_offset=0 if borrow else 1)
    if borrow:
        tensors["qzeros"] -= 0x11111111
    return tensors, matrix


def gptq_with_a_blank_g_idx(weight):
    tensors, matrix = gptq(weight)
    return tensors | {"g_idx": tensors["g_idx"] * 0}, matrix


def fp8_by_row(weight, divides=False):
    """The scales are powers of two, so that dividing and multiplying give the same bits."""
    scales = 2 ** (weight.abs().amax(1) / 448).log2().ceil()
    values = (weight / scales[:, None]).to(torch.float8_e4m3fn)
    stored = {"weight_scale_inv": 1 / scales} if divides else {"weight_scale": scales}
    return stored | {"weight": values}, values.float() * scales[:, None]


def modelopt_blocks(weight):
    tensors, matrix = packers.fp8(weight, block=(128, 128))
    return tensors | {"weight_scale": tensors["weight_scale"][:, None, :, None]}, matrix


def modelopt_mxfp8(weight):
    exponents = (packers.group_maxima(weight, 32) / 448).log2().ceil()
    spread = 2 ** exponents[:, torch.arange(weight.shape[1]) // 32]
    values = (weight / spread).to(torch.float8_e4m3fn)
    return {"weight": values, "weight_scale": (exponents + 127).byte()}, values.float() * spread


def modelopt_settings(algorithm):
    return {"quant_method": "modelopt", "quant_algo": algorithm, "ignore": ["lm_head"]}


GPTQMODEL_FP8 = {
    "quant_method": "fp8",
    "method": "fp8",
    "format": "float8_e4m3fn",
    "bits": 8,
    "group_size": -1,
    "pack_dtype": "int32",
    "weight_scale_method": "row",
    "weight_scale_semantics": "inverse",
}

VARIANTS = packers.FORMATS | {
    "gptq-blank-g_idx": (gptq_settings(), gptq_with_a_blank_g_idx),
    "gptq-zero-wraps": (gptq_settings(sym=False), gptq_with_zeros_of_zero),
    "gptq-zero-borrows": (
        gptq_settings(sym=False, meta={"quantizer": ["gptqmodel:2.2.0"]}),
        partial(gptq_with_zeros_of_zero, borrow=True),
    ),
    "gptq-without-g_idx": (gptq_settings(group_size=64), partial(gptq, group_size=64, g_idx=False)),
    "gptq-int8": (gptq_settings(8, sym=False), partial(gptq, bits=8, symmetric=False)),
    "gptq-v2-int4": (gptq_settings(format="gptq_v2"), partial(gptq, zero_offset=0)),
    "gptq-groups-of-16": (gptq_settings(group_size=16), partial(gptq, group_size=16)),
    "gptq-short-last-group": (
        gptq_settings(group_size=96),
        partial(gptq, group_size=96, g_idx=False),
    ),
    "gptq-short-last-group-act-order": (
        gptq_settings(group_size=48, desc_act=True),
        partial(gptq, group_size=48, symmetric=False, shuffle=1),
    ),
    "gptq-group-wider-than-matrix": (
        gptq_settings(group_size=1024),
        partial(gptq, group_size=1024),
    ),
    "marlin-one-group": (
        {"quant_method": "marlin", "group_size": -1},
        partial(packers.marlin, group_size=-1),
    ),
    "marlin-old-flag": (gptq_settings(group_size=128, is_marlin_format=True), packers.marlin),
    "compressed-packed-int8": (
        compressed_settings("pack-quantized", num_bits=8),
        partial(packers.packed_integers, bits=8, group_size=-1),
    ),
    "compressed-act-order": (
        compressed_settings("pack-quantized", num_bits=4, group_size=32, actorder="group"),
        partial(packers.packed_integers, shuffle=2),
    ),
    "compressed-fp8-uneven-blocks": (
        compressed_settings("float-quantized", type="float", block_structure=[48, 96]),
        partial(packers.fp8, block=(48, 96)),
    ),
    "compressed-old-zero-points": (
        compressed_settings("pack-quantized", num_bits=4, group_size=32, symmetric=False),
        partial(packers.packed_integers, symmetric=False, pack_zeros=False),
    ),
    "compressed-old-zero-points-int8": (
        compressed_settings("pack-quantized", num_bits=8, symmetric=False),
        partial(packers.packed_integers, bits=8, group_size=-1, symmetric=False, pack_zeros=False),
    ),
    "fp8-scales-that-divide": (GPTQMODEL_FP8, partial(fp8_by_row, divides=True)),
    "modelopt": (modelopt_settings("FP8"), packers.fp8),
    "modelopt-rows": (modelopt_settings("FP8_PER_CHANNEL_PER_TOKEN"), fp8_by_row),
    "modelopt-blocks": (modelopt_settings("fp8_pb_wo"), modelopt_blocks),
    "modelopt-mxfp4": (modelopt_settings("W4A16_MXFP4"), partial(packers.mxfp4, name="weight")),
    "modelopt-mxfp8": (modelopt_settings("MXFP8"), modelopt_mxfp8),
    "modelopt-w4a8-mxfp4": (
        modelopt_settings("W4A8_MXFP4_FP8"),
        partial(packers.mxfp4, name="weight"),
    ),
    "modelopt-w4a8-nvfp4": (
        modelopt_settings("W4A8_NVFP4_FP8"),
        partial(packers.nvfp4, modelopt=True, group_size=32),
    ),
    "compressed-nvfp4": (
        compressed_settings("nvfp4-pack-quantized", num_bits=4, type="float", group_size=16),
        packers.nvfp4,
    ),
    "fp8-one-scale": ({"quant_method": "fp8"}, packers.fp8),
}


@pytest.fixture
def quantized(tmp_path):
    """Makes a quantized checkpoint, and its twin in floats."""

    def make(settings, packer, family="llama", special=None):
        folder, twin = tmp_path / "quantized", tmp_path / "twin"
        quantize_checkpoint(tiny.shared_wide(family), folder, settings, packer, twin, special)
        return folder, twin

    return make


def test_every_listed_format_has_a_packer():
    assert tuple(packers.FORMATS) == tiny.FORMATS


@pytest.mark.parametrize("variant", VARIANTS)
def test_unpacked_weights_are_exact_and_stay_quantized(quantized, variant):
    folder, twin = quantized(*VARIANTS[variant])
    expected = {n: w for n, w in load_file(twin / "model.safetensors").items() if "_proj" in n}

    with closing(StoredWeights(open_checkpoint(folder))) as weights:
        for name, matrix in expected.items():
            unpacked = weights.matrix(name.removesuffix(".weight"), *matrix.shape)
            assert torch.equal(dense(unpacked, matrix.shape[1]), matrix), name
    assert len(expected) == 14


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.slow
def test_a_quantized_model_computes_what_its_twin_does(quantized, variant, device):
    assert_like_twin(*quantized(*VARIANTS[variant]), device)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("family", "format"), tiny.FAMILIES_IN_FORMATS)
def test_every_family_can_be_quantized(quantized, family, format, device):
    assert_like_twin(*quantized(*packers.FORMATS[format], family), device)


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe"])
@pytest.mark.parametrize("format", ["gptq-int4-act-order", "awq", "fp8-block", "nvfp4"])
def test_quantized_experts(quantized, family, format):
    assert_like_twin(*quantized(*packers.FORMATS[format], family), "reference")


def fp8_with_exponents(weight):
    """Scales that are powers of two, stored as a byte each."""
    tensors, _ = packers.fp8(weight, block=(128, 128))
    scales = 2 ** tensors["weight_scale"].log2().ceil()
    spread = torch.kron(scales, torch.ones(128, 128))[: weight.shape[0], : weight.shape[1]]
    values = (weight / spread).to(torch.float8_e4m3fn)
    tensors = {"weight": values, "weight_scale_inv": scales.to(torch.float8_e8m0fnu)}
    return tensors, values.float() * spread


@pytest.mark.parametrize(
    ("family", "settings", "packer"),
    [
        ("minimax_m2", {"fmt": "float8_e4m3fn"}, packers.FORMATS["fp8-block"][1]),
        ("deepseek_v3", {"fmt": "e4m3"}, packers.FORMATS["fp8-block"][1]),
        ("deepseek_v3", {"fmt": "e4m3", "scale_fmt": "ue8m0"}, fp8_with_exponents),
    ],
)
def test_fp8_blocks_as_deepseek_and_minimax_publish_them(tmp_path, family, settings, packer):
    """The block does not divide these sizes, nor the 576 outputs that give DeepSeek's latent."""
    settings = settings | packers.FORMATS["fp8-block"][0] | {"activation_scheme": "dynamic"}
    sizes = {"moe_intermediate_size": 136, "kv_lora_rank": 136} if family == "deepseek_v3" else {}
    source = tiny.shared(family, hidden_size=144, intermediate_size=136, **sizes)
    folder = quantize_checkpoint(source, tmp_path / "fp8", settings, packer, tmp_path / "twin")

    expected = transformers_logprobs(tmp_path / "twin")
    for device in DEVICES:
        assert distance(logprobs(folder, device), expected) < 1e-3


def test_a_router_may_be_quantized_too(quantized):
    assert_like_twin(*quantized(gptq_settings(), gptq, "qwen3_moe", {"gate": gptq}), "reference")


EXPERTS = "model.layers.0.mlp.experts"


def stack_experts(tensors):
    for name, parts in (("gate_up", ["gate", "up"]), ("down", ["down"])):
        for ending in ("", "_scale_inv"):
            names = [[f"{EXPERTS}.{i}.{p}_proj.weight{ending}" for p in parts] for i in range(6)]
            matrices = [torch.cat([tensors.pop(n) for n in expert]) for expert in names]
            tensors[f"{EXPERTS}.{name}_proj{ending}"] = torch.stack(matrices)
        tensors[f"{EXPERTS}.{name}_proj_activation_scale"] = torch.ones(6)
    return tensors


def test_fp8_experts_may_be_stored_stacked(quantized):
    """As they lie in transformers' memory: `gate_up_proj` and `gate_up_proj_scale_inv`."""
    packer = partial(packers.fp8, block=(32, 32), scale_name="weight_scale_inv")
    settings = {"quant_method": "fp8", "weight_block_size": [32, 32]}
    folder, _ = quantized(settings, packer, "qwen3_moe")
    expected = logprobs(folder, "cpu")

    assert torch.equal(logprobs(edit_tensors(folder, stack_experts), "cpu"), expected)

    scales = f"{EXPERTS}.down_proj_scale_inv"
    with pytest.raises(CheckpointError, match=rf"{scales} has shape \[5, "):
        load(edit_tensors(folder, lambda t: t | {scales: t[scales][:5]}))


MIXTURES = {
    "bits": {"k_proj": partial(gptq, bits=8), "up_proj": partial(gptq, bits=8, symmetric=False)},
    "groups": {"v_proj": partial(gptq, group_size=64), "gate_proj": partial(gptq, group_size=-1)},
    "orders": {"q_proj": partial(gptq, shuffle=1), "up_proj": partial(gptq, shuffle=2)},
    "a float part": {"k_proj": None, "down_proj": None},
    "the output layer": {"lm_head": gptq, "embed_tokens": gptq},
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("mixture", MIXTURES)
def test_modules_may_be_quantized_differently(quantized, mixture, device):
    assert_like_twin(*quantized(gptq_settings(), gptq, special=MIXTURES[mixture]), device)


@pytest.mark.parametrize("device", DEVICES)
def test_modelopt_may_mix_its_formats(quantized, device, caplog):
    nvfp4 = packers.FORMATS["nvfp4"][1]
    special = dict.fromkeys(["gate_proj", "up_proj", "o_proj", "embed_tokens", "lm_head"], nvfp4)
    layers = {"q_proj": {"quant_algo": "FP8"}, "up_proj": {"quant_algo": "NVFP4", "group_size": 16}}
    settings = modelopt_settings("MIXED_PRECISION") | {"quantized_layers": layers}

    assert_like_twin(*quantized(settings, packers.fp8, special=special), device)
    assert "mix formats" not in caplog.text


@pytest.mark.parametrize(
    ("format", "part", "bits", "message"),
    [
        ("mxfp4", "weight_scale", 0xFF, "not numbers"),
        ("nvfp4", "weight_scale", 0x7F, "not numbers"),
        ("nvfp4", "weight_scale", 0x81, "negative"),
        ("nvfp4", "weight_scale_2", 0xFF, "finite weights"),
    ],
)
def test_fp4_scales_must_be_sound(tmp_path, format, part, bits, message):
    name = f"model.layers.1.mlp.up_proj.{part}"

    def damage(tensors):
        tensors[name].view(-1)[-1:].view(torch.uint8).fill_(bits)
        return tensors

    with pytest.raises(CheckpointError, match=f"{name} .*{message}"):
        load(edit_tensors(copy(tiny.shared_quantized(format), tmp_path), damage))


def test_an_embedding_cannot_be_shuffled(quantized):
    folder, _ = quantized(gptq_settings(), gptq, special={"embed_tokens": partial(gptq, shuffle=1)})
    with pytest.raises(CheckpointError, match=r"model\.embed_tokens in act-order"):
        load(folder)


def assert_like_twin(folder, twin, device):
    ours, theirs = logprobs(folder, device), transformers_logprobs(twin)
    if device == "reference":
        assert distance(ours, theirs) < 1e-3
    else:  # Native kernels round their inputs to 8 bits. Weights of 4 bits diverge by 0.1 or more.
        assert divergence(ours, theirs) < 0.01


@pytest.mark.parametrize("case", range(150))
def test_fusing_loses_nothing(case):
    choose = random.Random(case).choice
    generator = torch.Generator().manual_seed(case)
    inputs = choose([32, 72, 128, 200])
    kinds = choose([["int4"], ["int4", "int8"], ["fp8"], ["fp8", "int8"]])
    shuffles = choose([[None], [0], [None, 0, 1]])
    parts, expected = [], []
    for _ in range(choose([2, 3])):
        kind, weight = choose(kinds), torch.randn(choose([3, 8]), inputs, generator=generator)
        bits, size = 4 if kind == "int4" else 8, choose([-1, 16, 32, 64, 96])
        r = packers.round_to_integers(weight, bits, size, choose([True, False]), choose(shuffles))
        if kind == "fp8":
            values = weight.to(torch.float8_e4m3fn)
            parts.append(assemble(kind, values.view(torch.uint8), r.scales, None, r.groups))
            expected.append(values.float() * r.scales[:, r.groups])
        else:
            parts.append(assemble(kind, r.values.byte(), r.scales, r.zeros.byte(), r.groups))
            expected.append(r.dense)

    fused = fuse(parts, inputs)

    if {part.kind for part in parts} != {"fp8", "int8"}:
        fused = dense(fused, inputs)
    assert torch.equal(fused, torch.cat(expected))


def test_parts_in_the_same_act_order_share_their_columns():
    rounded = packers.round_to_integers(torch.randn(8, 128), shuffle=0)
    part = assemble("int4", rounded.values.byte(), rounded.scales, None, rounded.groups)
    assert fuse([part, part, part], 128).shape == (24, 128)


@pytest.mark.parametrize(
    ("format", "file", "settings"),
    [
        ("gptq-int4", "quantize_config.json", {"bits": 4, "group_size": 128}),
        ("awq", "quant_config.json", {"w_bit": 4, "q_group_size": 64, "zero_point": True}),
        ("marlin", "quantize_config.json", {"bits": 4, "is_marlin_format": True}),
        (
            "compressed-fp8",
            "hf_quant_config.json",
            {
                "producer": {"name": "modelopt"},
                "quantization": {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"},
            },
        ),
    ],
)
def test_some_exports_keep_their_settings_in_another_file(tmp_path, format, file, settings):
    source = tiny.shared_quantized(format)
    folder = copy(source, tmp_path, drop=["quantization_config"])
    (folder / "model.safetensors").rename(folder / "model-4bit-128g.safetensors")
    with pytest.raises(CheckpointError, match=r"is quantized, but .*quantize_config\.json"):
        load(folder)

    (folder / file).write_text(json.dumps(settings))

    assert torch.equal(logprobs(folder), logprobs(source))


def test_a_bias_that_the_config_lacks_must_be_zero(tmp_path):
    source, name = tiny.shared_quantized("gptq-int4"), "model.layers.0.mlp.down_proj.bias"
    folder = edit_tensors(copy(source, tmp_path), lambda t: t | {name: torch.zeros(128)})
    assert torch.equal(logprobs(folder), logprobs(source))

    edit_tensors(folder, lambda t: t | {name: torch.ones(128)})
    with pytest.raises(CheckpointError, match=f"{name} has no place"):
        load(folder)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quant_method": "bitsandbytes"}, "'bitsandbytes' is not supported.*gptq"),
        ({"bits": 4, "group_size": 64}, "names no quant_method"),
        (gptq_settings(bits=3), "4 or 8 bits, not 3"),
        (gptq_settings(checkpoint_format="bitblas"), "bitblas"),
        (gptq_settings(bits="four"), "bits"),
        ({"quant_method": "awq", "version": "gemv"}, "not 'gemv'"),
        (compressed_settings("mxfp6-pack-quantized"), "mxfp6"),
        (compressed_settings("pack-quantized", num_bits=3), "not int3"),
        (compressed_settings("dense") | {"sparsity_config": {"format": "sparse-24"}}, "sparse-24"),
        (compressed_settings("dense") | {"transform_config": {"config_groups": {}}}, "rotations"),
        (gptq_settings(rotation="hadamard"), "need the 'hadamard' rotation"),
        (gptq_settings(pack_dtype="int16"), "pack_dtype"),
        (GPTQMODEL_FP8 | {"weight_scale_semantics": "log"}, "weight_scale_semantics"),
        (modelopt_settings("NVFP4_AWQ"), "quant_algo is 'NVFP4_AWQ'"),
        (
            modelopt_settings("MIXED_PRECISION")
            | {"quantized_layers": {"a": {"quant_algo": "Q2"}}},
            "quant_algo is 'Q2'",
        ),
        ({"quant_method": "mxfp4", "twist": 3}, "'twist' is unknown"),
        (modelopt_settings("FP8") | {"pre_quant_scale": True}, "'pre_quant_scale' is unknown"),
        (compressed_settings("dense", sub_block_structure=[1, 8]), "'sub_block_structure' is unk"),
        *((settings | {"twist": 3}, "'twist' is unknown") for settings, _ in VARIANTS.values()),
    ],
)
def test_unsupported_settings_are_refused_before_weights_are_needed(
    tmp_path, tiny_llama, settings, message
):
    folder = copy(tiny_llama, tmp_path, quantization_config=settings)
    (folder / "model.safetensors").unlink()
    with pytest.raises(CheckpointError, match=rf"config\.json: .*{message}"):
        load(folder)


def test_every_key_that_transformers_writes_is_known(tiny_llama):
    for settings in (
        GPTQConfig(4, dataset="c4"),
        AwqConfig(),
        FineGrainedFP8Config(),
        Mxfp4Config(),
    ):
        written = json.loads(settings.to_json_string(use_diff=False))
        assert declared_format(
            open_checkpoint(tiny_llama, overrides={"quantization_config": written})
        )


def test_an_unknown_key_can_be_turned_off(tmp_path):
    settings = gptq_settings(group_size=128, twist=3)
    folder = copy(tiny.shared_quantized("gptq-int4"), tmp_path, quantization_config=settings)
    checkpoint = open_checkpoint(folder, overrides={"quantization_config": {"twist": None}})
    assert declared_format(checkpoint).bits == 4


@pytest.mark.parametrize("format", tiny.FORMATS)
@pytest.mark.slow
def test_a_damaged_part_of_a_matrix_is_named(tmp_path, format):
    source, module = tiny.shared_quantized(format), "model.layers.1.mlp.down_proj"
    tensors = load_file(source / "model.safetensors")
    parts = [
        n for n in tensors if n.startswith(module) and not n.endswith(("space", "input_scale"))
    ]
    damages = [
        lambda t: torch.cat([t.reshape(1, -1)] * 3),
        lambda t: t.reshape(-1)[:0],
        lambda t: t.reshape(1, 1, -1),
        lambda t: t.view(torch.uint8).bool() if t.ndim else t.bool(),
    ]
    assert len(parts) >= 2
    for part in parts:
        for damage in damages:
            folder = copy(source, tmp_path)
            edit_tensors(folder, lambda t, part=part, damage=damage: t | {part: damage(t[part])})
            with pytest.raises(CheckpointError, match=rf"model\.safetensors: the tensor {module}"):
                load(folder)


def test_act_order_needs_a_sound_g_idx(tmp_path):
    name = "model.layers.0.self_attn.q_proj.g_idx"
    folder = copy(tiny.shared_quantized("gptq-int4-act-order"), tmp_path)
    with pytest.raises(CheckpointError, match="g_idx names groups outside"):
        load(edit_tensors(folder, lambda t: t | {name: t[name] + 1}))
    with pytest.raises(CheckpointError, match="g_idx leaves some of the 4 groups without inputs"):
        load(edit_tensors(folder, lambda t: t | {name: t[name] * 0}))
    with pytest.raises(CheckpointError, match=f"has no tensor {name}"):
        load(edit_tensors(folder, lambda t: {n: v for n, v in t.items() if n != name}))


def test_bytes_are_not_taken_for_floats(tmp_path):
    folder = copy(tiny.shared_quantized("compressed-int8"), tmp_path, drop=["quantization_config"])
    edit_tensors(folder, lambda t: {name: t[name] for name in t if "_scale" not in name})
    with pytest.raises(CheckpointError, match=r"q_proj\.weight is of type torch\.int8"):
        load(folder)
