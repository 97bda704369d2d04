"""Families with recurrent layers: their states, their shards, and their published layouts."""

import json
from functools import partial

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from surefoot.backends.ops import LinearAttention
from surefoot.core.batch import Span
from surefoot.core.errors import CheckpointError
from surefoot.models.caches import Caches
from tests import tiny
from tests.checkpoints import packers
from tests.checkpoints.test_formats import assert_like_twin
from tests.models.helpers import (
    DEVICES,
    TOKENS,
    copy,
    distance,
    edit_json,
    edit_tensors,
    load,
    logprobs,
    model_logprobs,
    transformers_logprobs,
)
from tests.models.test_shards import assert_like_whole


@pytest.mark.parametrize(
    ("family", "layers"),
    [
        ("qwen3_5", {"layer_types": ("linear_attention",) * 3}),
        ("nemotron_h", {"hybrid_override_pattern": "M-M-M"}),
    ],
)
def test_the_twins_states_remember_for_more_than_64_tokens(family, layers):
    """Otherwise a fault in the state would hide below the tolerance of the other tests."""
    _, model = load(tiny.shared(family, **layers))
    changed = [TOKENS[0] + 1, *TOKENS[1:]]
    assert distance(model_logprobs(model)[70:], model_logprobs(model, changed)[70:]) > 0.02
    for kept in (each for layer in model.keeps for each in layer):
        assert not isinstance(kept, LinearAttention) or kept.heads > kept.key_heads


@pytest.mark.parametrize("family", tiny.HYBRIDS)
def test_bits_depend_on_neither_cuts_nor_replay(family):
    _, model = load(tiny.shared(family), "cpu", "bfloat16")
    expected = model_logprobs(model)
    assert torch.equal(model_logprobs(model, cuts=[1, 2, 3, 5, 64, 79], eager=True), expected)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", tiny.HYBRIDS)
def test_rows_that_are_finished_late_have_the_same_bits(family, device):
    """These twins end in a recurrent layer, or in layers that have no mixer."""
    _, model = load(tiny.shared(family), device)
    caches, rows = Caches(model.ops, model.keeps, pages=1).layers, [11, 0, 7]
    batch = [Span([0], 0, TOKENS[:12], saves=[(12, 0)])]
    whole = model.compile(caches, 12, eager=False)(batch)[rows]
    unfinished = model.compile_unfinished(caches, 12, eager=False)(batch)
    assert torch.equal(model.finish(unfinished, rows), whole)


@pytest.mark.parametrize("family", ["qwen3_5_moe", "nemotron_h"])
def test_taps_are_the_inputs_of_transformers_layers(family):
    _, model = load(folder := tiny.shared(family))
    caches, taps = Caches(model.ops, model.keeps, pages=1).layers, range(model.layers)
    ours = model.compile(caches, 12, False, taps)([Span([0], 0, TOKENS[:12], saves=[(12, 0)])])
    with torch.no_grad():
        twin = AutoModelForCausalLM.from_pretrained(folder)
        *inputs, final = twin(torch.tensor([TOKENS[:12]]), output_hidden_states=True).hidden_states
    assert distance(ours, torch.cat([final, *inputs], dim=-1)[0]) < 1e-3


SIX_HEADS = {"num_attention_heads": 6, "head_dim": 16}
UNEVEN = {
    "qwen3_5_moe": {"linear_num_key_heads": 3, "linear_num_value_heads": 9, "attention_bias": True},
    "qwen3_next": {"linear_num_key_heads": 1, "linear_num_value_heads": 5},
    "nemotron_h": {"mamba_num_heads": 6, "n_groups": 1, "use_bias": True},
    "lfm2": {"conv_bias": True, "hidden_size": 96},
}


@pytest.mark.parametrize("family", UNEVEN)
def test_heads_and_groups_that_do_not_divide(family):
    assert_like_whole(tiny.shared(family, **SIX_HEADS | UNEVEN[family]), sizes=(2, 5))


def test_latent_experts_on_several_ranks():
    assert_like_whole(tiny.shared("nemotron_h", moe_latent_size=32, mlp_bias=True), sizes=[3])


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_next", "nemotron_h"])
def test_quantizing_at_load_rounds_as_in_the_whole(family):
    assert_like_whole(tiny.shared(family), quantization="int4")


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe"])
def test_multimodal_qwen_serves_its_language_model(tmp_path, caplog, family):
    """As published: stacked experts, a vision tower, an MTP head, and the outer config's tying."""
    source = tiny.shared(family, tie_word_embeddings=True)
    text = AutoModelForCausalLM.from_pretrained(source)
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1}
    vision |= {"out_hidden_size": 64, "num_position_embeddings": 4}
    nested = text.config.to_dict()
    config = AutoConfig.for_model(
        family, text_config=nested, vision_config=vision, tie_word_embeddings=True
    )
    model = AutoModelForImageTextToText.from_config(config)
    model.model.language_model.load_state_dict(text.model.state_dict())
    model.save_pretrained(tmp_path, save_original_format=False)
    del nested["tie_word_embeddings"]
    edit_json(tmp_path / "config.json", text_config=json.loads(json.dumps(nested, default=str)))
    head = dict.fromkeys(["mtp.fc.weight", "mtp.layers.0.self_attn.q_norm.weight"], torch.ones(3))
    edit_tensors(tmp_path, lambda tensors: tensors | head)

    with torch.no_grad():
        expected = model.eval()(torch.tensor([TOKENS])).logits[0].log_softmax(-1)
    assert distance(logprobs(tmp_path), expected) < 1e-3
    assert not [record for record in caplog.records if record.name.startswith("surefoot")]


def test_nemotron_as_published_and_as_transformers_holds_it(tmp_path):
    source = tiny.shared("nemotron_h")
    expected = logprobs(source)
    older = {"hybrid_override_pattern": "M-*ME", "time_step_limit": [0.0, float("inf")]}
    folder = copy(source, tmp_path, drop=["layers_block_type"], **older)
    assert torch.equal(logprobs(folder), expected)

    edit_json(
        folder / "config.json",
        drop=older,
        layers_block_type=["mamba", "mlp", "attention", "mamba", "moe"],
    )
    state = AutoModelForCausalLM.from_pretrained(source).state_dict()
    assert "model.layers.4.mixer.experts.up_proj" in state
    assert torch.equal(logprobs(edit_tensors(folder, lambda _: state)), expected)


def test_old_lfm2_configs(tmp_path):
    folder = copy(
        tiny.shared("lfm2", tie_word_embeddings=True),
        tmp_path,
        drop=["layer_types", "intermediate_size", "rope_parameters", "tie_word_embeddings"],
        full_attn_idxs=[1],
        block_ff_dim=100,
        block_ffn_dim_multiplier=1.5,
        rope_theta=500.0,
        tie_embedding=True,
    )
    assert distance(logprobs(folder), transformers_logprobs(folder)) < 1e-3


_ATTENTION = ("q_proj", "k_proj", "v_proj", "o_proj")
_DELTA_NET = ("in_proj_qkv", "in_proj_z", "out_proj")
_PACKED_GATE = partial(packers.packed_integers, symmetric=False)


@pytest.mark.parametrize(
    ("family", "format", "special"),
    [
        ("qwen3_5_moe", "fp8-block", dict.fromkeys(_ATTENTION + _DELTA_NET)),
        ("qwen3_5", "awq", dict.fromkeys(_ATTENTION[:3])),
        ("qwen3_5", "gptq-int4", {"k_proj": None}),
        ("qwen3_5", "compressed-int4", dict.fromkeys(["in_proj_a", "in_proj_b"], _PACKED_GATE)),
        ("qwen3_5", "compressed-int4", {"in_proj_b": _PACKED_GATE}),
        (
            "qwen3_next",
            "compressed-int4",
            dict.fromkeys(["in_proj_ba", "shared_expert_gate"], _PACKED_GATE),
        ),
        ("nemotron_h", "gptq-int4-act-order", {}),
    ],
)
def test_any_module_may_be_quantized_or_left_in_floats(tmp_path, family, format, special):
    folder, twin, source = tmp_path / "quantized", tmp_path / "twin", tiny.shared_wide(family)
    packers.quantize_checkpoint(source, folder, *packers.FORMATS[format], twin, special)
    assert_like_twin(folder, twin, "reference")


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("qwen3_5", {"linear_num_key_heads": 3}, "must be a multiple of linear_num_key_heads"),
        ("qwen3_5", {"layer_types": ["full_attention"]}, "must have num_hidden_layers entries"),
        ("nemotron_h", {"n_groups": 3}, "must be a multiple of n_groups"),
        ("nemotron_h", {"n_group": 3}, "8 experts cannot form n_group = 3"),
        ("nemotron_h", {"topk_group": 1}, "more than the number of experts to choose from"),
        ("nemotron_h", {"layers_block_type": ["mlp"]}, "with Mamba2 or attention"),
        ("lfm2", {"conv_L_cache": 4}, r"conv.conv.weight has shape \[64, 1, 3\]"),
    ],
)
def test_impossible_configs_are_refused(tmp_path, family, changes, message):
    with pytest.raises(CheckpointError, match=message):
        load(copy(tiny.shared(family), tmp_path, **changes))
