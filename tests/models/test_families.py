"""Each family computes what transformers does, from every layout in which it is published."""

import json

import msgspec
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, Gemma3Config, Gemma4Config
from transformers import Gemma3ForConditionalGeneration as MultimodalGemma
from transformers import Gemma4ForConditionalGeneration as MultimodalGemma4

from surefoot.checkpoints import open_checkpoint
from surefoot.core.errors import CheckpointError, ConfigError
from surefoot.models.families.smolvlm import SmolVlm
from surefoot.models.registry import FAMILIES, read_config
from tests import tiny, tiny_vision
from tests.models.helpers import (
    DEVICES,
    TOKENS,
    copy,
    distance,
    divergence,
    edit_json,
    edit_tensors,
    load,
    logprobs,
    transformers_logprobs,
)

QUIRKS = {
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "tied": ("llama", {"tie_word_embeddings": True}),
    "wide heads": ("llama", {"head_dim": 48, "num_key_value_heads": 1}),
    "odd sizes": ("llama", {"hidden_size": 72, "intermediate_size": 100, "vocab_padding": 13}),
    "gelu": ("llama", {"hidden_act": "gelu"}),
    "bfloat16 files": ("llama", {"dtype": "bfloat16"}),
    "float16 files": ("llama", {"dtype": "float16"}),
    "shards": ("llama", {"max_shard_size": "100KB"}),
    "no window": ("mistral", {"sliding_window": None}),
    "late window": ("qwen2", {"use_sliding_window": True, "max_window_layers": 1}),
    "qwen3 biases": ("qwen3", {"attention_bias": True, "tie_word_embeddings": True}),
    "raw shares": ("qwen3_moe", {"norm_topk_prob": False, "use_sliding_window": True}),
    "sparse step": ("qwen3_moe", {"decoder_sparse_step": 2, "mlp_only_layers": []}),
    "mixtral window": ("mixtral", {"sliding_window": 7}),
    "phi3 window": ("phi3", {"sliding_window": 33}),
    "phi3 short": ("phi3", {"original_max_position_embeddings": 512}),
    "phi3 partial rope": ("phi3", {"num_attention_heads": 2, "partial_rotary_factor": 0.5}),
    "gemma stretched": ("gemma3", {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}),
    "gemma capped": ("gemma3", {"final_logit_softcapping": 3.0}),
    "gemma 4 dense": (
        "gemma4",
        {"enable_moe_block": False, "global_head_dim": 512, "attention_bias": True},
    ),
    "muse rope by layer": (
        "muse_glimmer",
        {"layer_rope_theta": [0, 500], "rope_theta": 500.0, "attention_bias": True},
    ),
    "qwen3.5 biases": ("qwen3_5", {"attention_bias": True, "tie_word_embeddings": True}),
    "qwen3.5 interval": (
        "qwen3_5",
        {"layer_types": None, "full_attention_interval": 3, "linear_conv_kernel_dim": 2},
    ),
    "qwen3-next heads": (
        "qwen3_next",
        {"linear_num_key_heads": 3, "linear_num_value_heads": 9, "linear_value_head_dim": 24}
        | {"norm_topk_prob": False, "decoder_sparse_step": 3},
    ),
    "nemotron latent": (
        "nemotron_h",
        {"moe_latent_size": 32, "mlp_bias": True, "use_bias": True, "n_group": 1, "topk_group": 1},
    ),
    "nemotron limits": (
        "nemotron_h",
        {"time_step_limit": [0.4, 0.9], "use_conv_bias": False, "norm_topk_prob": False}
        | {"hybrid_override_pattern": "M*E-M", "n_groups": 1},
    ),
    "lfm2 tied": ("lfm2", {"tie_word_embeddings": True, "conv_bias": True, "conv_L_cache": 4}),
    "lfm2 width": ("lfm2", {"block_auto_adjust_ff_dim": False}),
    "smollm3 window": ("smollm3", {"use_sliding_window": True, "sliding_window": 9}),
    "smollm3 list": ("smollm3", {"no_rope_layers": [0, 1, 0]}),
    "granite biases": ("granitemoe", {"attention_bias": True, "residual_multiplier": 1.0}),
    "neox in series": ("gpt_neox", {"use_parallel_residual": False, "attention_bias": False}),
    "glm groups": (
        "glm4_moe",
        {"n_group": 3, "topk_group": 2, "n_shared_experts": 2, "first_k_dense_replace": 0}
        | {"use_qk_norm": False, "norm_topk_prob": False},
    ),
    "gpt2 scales": ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "n_inner": 96}),
    "gpt2 untied": ("gpt2", {"scale_attn_weights": False, "tie_word_embeddings": False}),
}


def test_every_family_has_a_tiny_model():
    folders = [*map(tiny.shared, tiny.FAMILIES)]
    folders += map(tiny_vision.shared, ["smolvlm", "qwen3_vl", "qwen3_vl_moe"])
    assert {type(load(folder)[1]) for folder in folders} == set(FAMILIES)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_float32_matches_transformers(family, device):
    folder = tiny.shared(family)
    assert distance(logprobs(folder, device), transformers_logprobs(folder)) < 1e-3


@pytest.mark.parametrize("quirk", QUIRKS)
def test_quirks_match_transformers(tmp_path, quirk):
    family, options = QUIRKS[quirk]
    folder = tiny.build(tmp_path, family, **options)
    expected = transformers_logprobs(folder)
    for device in DEVICES:
        assert distance(logprobs(folder, device), expected) < 1e-3


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_half_precision_stays_close(family, precision, device):
    folder = tiny.shared(family)
    error = (logprobs(folder, device, precision=precision) - transformers_logprobs(folder)).abs()
    assert 1e-5 < error.mean() < 0.05


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_quantizing_at_load(family, device):
    folder = tiny.shared(family)
    exact = transformers_logprobs(folder)
    int8, int4 = (
        divergence(logprobs(folder, device, quantization=kind), exact) for kind in ("int8", "int4")
    )
    assert 0 < int8 < 0.02
    assert int8 < int4 < 0.6


def test_weight_bytes_count_what_is_kept():
    vectors, table, layers = 5 * 64, 400 * 64, 2 * 64 * (128 + 64 + 3 * 128)
    tied, untied = tiny.shared(tie_word_embeddings=True), tiny.shared()

    def size(folder, **options):
        return load(folder, **options)[1].weight_bytes - 4 * vectors

    assert size(untied) == 4 * (layers + 2 * table)
    assert size(tied, precision="bfloat16") == 2 * (layers + table)
    assert size(tied, quantization="int4") == (layers * 18 + table * 34) // 32


@pytest.mark.parametrize(
    "model_type", [family.model_types[0] for family in FAMILIES if family is not SmolVlm]
)
def test_defaults_are_those_of_transformers(tmp_path, model_type):
    # GLM's default sizes give heads of 42, of which rope cannot rotate half.
    needed = {"head_dim": 128} if model_type == "glm4_moe" else {}
    if model_type == "qwen3_vl_moe_text":  # The outer config's default counts, which is this.
        needed = {"tie_word_embeddings": False}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type} | needed))
    ours, theirs = read_config(open_checkpoint(tmp_path)), AutoConfig.from_pretrained(tmp_path)

    theirs.allow_global_per_layer_attribute_access = True  # Gemma 4's heads differ by layer.
    given = {k: v for k, v in msgspec.structs.asdict(ours).items() if v is not None}
    shared = {key for key in given if getattr(theirs, key, None) is not None}
    assert len(shared) >= 8
    assert {k: given[k] for k in shared} == {k: getattr(theirs, k) for k in shared}
    if model_type in ("gpt2", "nemotron_h"):  # They have no rope.
        return
    usual_head = theirs.hidden_size // theirs.num_attention_heads
    assert ours.kv_heads == getattr(theirs, "num_key_value_heads", theirs.num_attention_heads)
    assert ours.head_size == (getattr(theirs, "head_dim", None) or usual_head)
    layer_types = getattr(theirs, "layer_types", None) or ["sliding_attention"]
    for layer, kind in enumerate(layer_types):
        window = getattr(theirs, "sliding_window", None) if kind == "sliding_attention" else None
        rope = theirs.rope_parameters.get(kind, theirs.rope_parameters)
        assert (ours.window(layer), ours.rope(layer).rope_theta) == (window, rope["rope_theta"])


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe", "granitemoe", "minimax_m2"])
def test_experts_may_be_stored_stacked(tmp_path, family):
    source = tiny.shared(family)
    state = AutoModelForCausalLM.from_pretrained(source).state_dict()
    assert any(name.endswith(".experts.gate_up_proj") for name in state)
    folder = edit_tensors(copy(source, tmp_path), lambda _: state)
    for device in DEVICES:
        assert torch.equal(logprobs(folder, device), logprobs(source, device))

    (folder / "model.safetensors").unlink()
    torch.save(state, folder / "pytorch_model.bin")
    assert torch.equal(logprobs(folder, quantization="int8"), logprobs(source, quantization="int8"))


@pytest.mark.parametrize(("family", "prefix"), [("llama", "model."), ("gpt2", "transformer.")])
def test_the_prefix_is_optional_and_buffers_are_skipped(tmp_path, family, prefix):
    buffers = ("h.0.attn.bias", "h.0.attn.masked_bias", "layers.0.self_attn.k_zero_point")
    buffers += tuple(f"layers.0.self_attn.rotary_emb.{name}" for name in ("inv_freq", "cos_cached"))
    folder = edit_tensors(
        copy(tiny.shared(family), tmp_path),
        lambda tensors: (
            {name.removeprefix(prefix): t for name, t in tensors.items()}
            | dict.fromkeys(buffers, torch.ones(3))
        ),
    )
    assert torch.equal(logprobs(folder), logprobs(tiny.shared(family)))


def test_old_gemma_configs(tmp_path):
    folder = copy(
        tiny.shared("gemma3"),
        tmp_path,
        drop=["layer_types", "rope_parameters"],
        rope_theta=50_000,
        rope_local_base_freq=300,
        rope_scaling={"rope_type": "linear", "factor": 8},
    )
    assert distance(logprobs(folder), transformers_logprobs(folder)) < 1e-3


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("gpt_neox", {"rotary_pct": 0.5, "rotary_emb_base": 300}),
        ("minimax_m2", {"rotary_dim": 8, "rope_theta": 300}),
        ("glm4_moe", {"partial_rotary_factor": 0.25, "rope_theta": 300}),
    ],
)
def test_partial_rope_as_published(tmp_path, family, keys):
    drop = ["rope_parameters", "partial_rotary_factor"]
    folder = copy(tiny.shared(family), tmp_path, drop=drop, **keys)
    assert distance(logprobs(folder), transformers_logprobs(folder)) < 1e-3


def test_granite_refuses_biases_that_its_multiplier_would_miss(tmp_path):
    with pytest.raises(CheckpointError, match="attention_bias is not supported"):
        load(copy(tiny.shared("granitemoe"), tmp_path, attention_bias=True))


@pytest.mark.parametrize("original_names", [True, False])
def test_multimodal_gemma_serves_its_language_model(tmp_path, caplog, original_names):
    text = AutoModelForCausalLM.from_pretrained(tiny.shared("gemma3"))
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 1, "image_size": 32, "patch_size": 16}
    config = Gemma3Config(text_config=text.config, vision_config=vision, mm_tokens_per_image=4)
    model = MultimodalGemma(config)
    model.model.language_model.load_state_dict(text.model.state_dict())
    model.save_pretrained(tmp_path, save_original_format=original_names)

    assert torch.equal(logprobs(tmp_path), logprobs(tiny.shared("gemma3")))
    assert not [record for record in caplog.records if record.name.startswith("surefoot")]


@pytest.mark.parametrize("family", ["gemma4", "gemma4_e"])
def test_gemma_4_as_published(tmp_path, caplog, family):
    """With towers, the older keys for its heads, and weights for the KV that a layer borrows."""
    text = AutoModelForCausalLM.from_pretrained(tiny.shared(family))
    tower = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    vision = tower | {"intermediate_size": 8, "num_key_value_heads": 1, "head_dim": 8}
    config = Gemma4Config(text_config=text.config, vision_config=vision, audio_config=tower)
    model = MultimodalGemma4(config)
    model.model.language_model.load_state_dict(text.model.state_dict())
    model.save_pretrained(tmp_path)
    settings = json.loads((tmp_path / "config.json").read_text())["text_config"]
    del settings["per_layer_config"]
    settings |= {"global_head_dim": 32, "num_global_key_value_heads": 1}
    settings |= {"use_bidirectional_attention": "vision"}
    edit_json(tmp_path / "config.json", text_config=settings)
    if family == "gemma4_e":
        unused = {"model.language_model.layers.3.self_attn.k_proj.weight": torch.ones(64, 64)}
        edit_tensors(tmp_path, lambda tensors: tensors | unused)

    assert torch.equal(logprobs(tmp_path), logprobs(tiny.shared(family)))
    assert not [record for record in caplog.records if record.name.startswith("surefoot")]


def test_muse_glimmer_leaves_its_vision_tower_without_a_warning(caplog):
    load(tiny.shared("muse_glimmer"))
    assert not [record for record in caplog.records if record.name.startswith("surefoot")]


def test_unified_gemma_4(tmp_path):
    folder = copy(
        tiny.shared("gemma4", enable_moe_block=False),
        tmp_path,
        drop=["hidden_size_per_layer_input"],
        model_type="gemma4_unified_text",
        architectures=["Gemma4UnifiedForCausalLM"],
    )
    assert distance(logprobs(folder), transformers_logprobs(folder)) < 1e-3


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        ({"num_kv_shared_layers": 25}, "no KV for layer 5"),
        ({"num_kv_shared_layers": 1, "per_layer_config": {"29": {"head_dim": 64}}}, "other heads"),
        ({"per_layer_config": {"03": {"intermediate_size": 64}}}, "intermediate_size"),
        ({"attention_k_eq_v": True, "num_global_key_value_heads": 3}, "KV heads of layer 5"),
        ({"rope_scaling": {"rope_type": "default", "partial_rotary_factor": 0.5}}, "proportional"),
        ({"enable_moe_block": True}, "needs num_experts"),
        ({"vocab_size_per_layer_input": 8}, "less than vocab_size"),
        ({"use_bidirectional_attention": "all"}, "cannot generate text"),
    ],
)
def test_impossible_gemma_4_configs(tmp_path, settings, problem):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gemma4_text"} | settings))
    with pytest.raises(CheckpointError, match=problem):
        read_config(open_checkpoint(tmp_path))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_dummy_weights_need_only_a_config(tmp_path, family, device):
    (tmp_path / "config.json").write_bytes((tiny.shared(family) / "config.json").read_bytes())
    first, second = (logprobs(tmp_path, device, TOKENS[:8], dummy=True) for _ in range(2))
    assert first.isfinite().all() and first.std() > 0.01
    assert torch.equal(first, second)
    assert open_checkpoint(tmp_path).identity != open_checkpoint(tiny.shared(family)).identity


def test_dummy_weights_are_as_small_as_the_real_ones():
    quantized, plain = tiny.shared_quantized("awq"), tiny.shared_wide()
    size = load(quantized, dummy=True)[1].weight_bytes
    assert size == load(plain, quantization="int4")[1].weight_bytes


def test_learned_positions_cannot_be_stretched(tiny_gpt2):
    with pytest.raises(ConfigError, match="only 512 positions"):
        load(tiny_gpt2, max_model_len=513)
