"""What transformers calls each tensor of a GGUF file."""

import re
from typing import NamedTuple


class Names(NamedTuple):
    """Keys are whole names, or else stems that keep their `.weight` or `.bias`."""

    layers: str
    model: dict[str, str]
    layer: dict[str, str]


def _attention(module: str) -> dict[str, str]:
    parts = {f"attn_{part}": f"{part}_proj" for part in ("q", "k", "v", "gate", "q_a", "q_b")}
    parts |= {"attn_output": "o_proj", "attn_q_norm": "q_norm", "attn_k_norm": "k_norm"}
    parts |= {"attn_qkv": "qkv_proj", "attn_sinks.weight": "sinks"}
    parts |= {"attn_kv_a_mqa": "kv_a_proj_with_mqa", "attn_kv_b": "kv_b_proj"}
    parts |= {"attn_q_a_norm": "q_a_layernorm", "attn_kv_a_norm": "kv_a_layernorm"}
    return _within(module, parts)


def _feed_forward(module: str, shared: str = "shared_experts") -> dict[str, str]:
    parts = {"ffn_gate_inp": "gate", "exp_probs_b.bias": "gate.e_score_correction_bias"}
    parts |= {"ffn_gate_inp_shexp": "shared_expert_gate"}
    parts |= {"ffn_latent_down": "fc1_latent_proj", "ffn_latent_up": "fc2_latent_proj"}
    for part in ("gate", "up", "down"):
        parts[f"ffn_{part}"] = f"{part}_proj"
        parts[f"ffn_{part}_shexp"] = f"{shared}.{part}_proj"
    return _within(module, parts) | _experts(f"{module}.experts")


def _experts(module: str) -> dict[str, str]:
    return {f"ffn_{part}_exps": f"{module}.{{}}.{part}_proj" for part in ("gate", "up", "down")}


def _recurrent(module: str, parts: dict[str, str]) -> dict[str, str]:
    common = {"ssm_a": "A_log", "ssm_dt.bias": "dt_bias", "ssm_conv1d": "conv1d"}
    return _within(module, common | {"ssm_norm": "norm", "ssm_out": "out_proj"} | parts)


def _within(module: str, parts: dict[str, str]) -> dict[str, str]:
    return {stored: f"{module}.{part}" for stored, part in parts.items()}


def _like_llama(layer: dict[str, str], **model: str) -> Names:
    return Names(_LLAMA.layers, _LLAMA.model | model, _LLAMA.layer | layer)


_MTP = {f"nextn.{part}": part for part in ("eh_proj", "enorm", "hnorm", "embed_tokens")}
_MTP |= {f"nextn.shared_head_{part}": f"shared_head.{part}" for part in ("norm", "head")}
_LLAMA = Names(
    "model.layers",
    {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"},
    {"attn_norm": "input_layernorm"}
    | dict.fromkeys(("ffn_norm", "post_attention_norm"), "post_attention_layernorm")
    | _attention("self_attn")
    | _feed_forward("mlp")
    | _MTP,
)
_SANDWICH = {"ffn_norm": "pre_feedforward_layernorm", "post_ffw_norm": "post_feedforward_layernorm"}
_DELTA_NET = {"attn_qkv": "in_proj_qkv", "attn_gate": "in_proj_z"}
_DELTA_NET |= {"ssm_alpha": "in_proj_a", "ssm_beta": "in_proj_b"}
_QWEN3_5 = _like_llama(
    _recurrent("linear_attn", _DELTA_NET) | _feed_forward("mlp", "shared_expert")
)
_NEMOTRON_H = Names(
    "backbone.layers",
    _LLAMA.model | {"token_embd": "backbone.embeddings", "output_norm": "backbone.norm_f"},
    dict.fromkeys(("attn_norm", "post_attention_norm"), "norm")
    | _attention("mixer")
    | _feed_forward("mixer")
    | _recurrent("mixer", {"ssm_in": "in_proj", "ssm_d": "D"})
    | _MTP
    | {"nextn.shared_head_norm": "final_layernorm"},
)
_GEMMA4_LAYER = {
    "layer_output_scale.weight": "layer_scalar",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "ffn_gate_inp": "router.proj",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
}
_LFM2_LAYER = {"attn_norm": "operator_norm", "ffn_norm": "ffn_norm"}
_LFM2_LAYER |= {f"shortconv.{part}": f"conv.{part}" for part in ("conv", "in_proj", "out_proj")}
_LFM2_LAYER |= _within("feed_forward", {"ffn_gate": "w1", "ffn_down": "w2", "ffn_up": "w3"})
_LFM2_LAYER |= _within("self_attn", {f"attn_{part}_norm": f"{part}_layernorm" for part in "qk"})
_BERT_EMBEDDINGS = {"token_embd": "word_embeddings", "token_embd_norm": "LayerNorm"}
_BERT_EMBEDDINGS |= {"position_embd": "position_embeddings", "token_types": "token_type_embeddings"}

_NAMES = {
    "qwen3next": _QWEN3_5,
    "qwen35": _QWEN3_5,
    "qwen35moe": _QWEN3_5,
    "nemotron_h": _NEMOTRON_H,
    "nemotron_h_moe": _NEMOTRON_H,
    "lfm2": _like_llama(
        _LFM2_LAYER | {"attn_output": "self_attn.out_proj"},
        token_embd_norm="model.embedding_norm",
        output_norm="model.embedding_norm",
    ),
    "granitemoe": _like_llama(
        _experts("block_sparse_moe.experts") | {"ffn_gate_inp": "block_sparse_moe.router"}
    ),
    "phi3": _like_llama({"ffn_up": "mlp.gate_up_proj"}),
    "gemma3": _like_llama(_SANDWICH),
    "gemma4": _like_llama(
        _SANDWICH | _experts("experts") | _GEMMA4_LAYER,
        per_layer_token_embd="model.embed_tokens_per_layer",
        per_layer_model_proj="model.per_layer_model_projection",
        per_layer_proj_norm="model.per_layer_projection_norm",
    ),
    "muse-glimmer": _like_llama(_SANDWICH),
    "gpt-oss": _like_llama({"ffn_gate_inp": "mlp.router"}),
    "gpt2": Names(
        "transformer.h",
        _within("transformer", {"token_embd": "wte", "position_embd": "wpe", "output_norm": "ln_f"})
        | {"output": "lm_head"},
        {"attn_norm": "ln_1", "attn_qkv": "attn.c_attn", "attn_output": "attn.c_proj"}
        | {"ffn_norm": "ln_2", "ffn_up": "mlp.c_fc", "ffn_down": "mlp.c_proj"},
    ),
    "bert": Names(
        "encoder.layer",
        _within("embeddings", _BERT_EMBEDDINGS),
        _within("attention.self", {"attn_q": "query", "attn_k": "key", "attn_v": "value"})
        | _within("attention.output", {"attn_output": "dense", "attn_output_norm": "LayerNorm"})
        | _within("output", {"ffn_down": "dense", "layer_output_norm": "LayerNorm"})
        | {"ffn_up": "intermediate.dense"},
    ),
    "gptneox": Names(
        "gpt_neox.layers",
        _within("gpt_neox", {"token_embd": "embed_in", "output_norm": "final_layer_norm"})
        | {"output": "embed_out"},
        _LLAMA.layer
        | _within("attention", {"attn_qkv": "query_key_value", "attn_output": "dense"})
        | _within("mlp", {"ffn_up": "dense_h_to_4h", "ffn_down": "dense_4h_to_h"}),
    ),
}


def split_name(name: str) -> tuple[int | None, str]:
    """A tensor's layer, if it has one, and its name within that."""
    found = re.fullmatch(r"blk\.(\d{1,9})\.(.*)", name, re.ASCII)
    return (int(found[1]), found[2]) if found else (None, name)


def original_name(architecture: str, layers: int, name: str) -> str:
    """One expert is named like `ffn_up_exps.7.weight`. An unknown tensor keeps its own name."""
    names, (layer, part) = _NAMES.get(architecture, _LLAMA), split_name(name)
    table = names.model if layer is None else names.layer
    stem, _, ending = part.rpartition(".")
    stem, _, expert = stem.rpartition(".") if "_exps." in stem else (stem, "", "")
    known = table.get(part) or (f"{table[stem].format(expert)}.{ending}" if stem in table else part)
    if layer is None:
        return known
    if names is _NEMOTRON_H and layer >= layers:  # The two blocks of its MTP head share a layer.
        second = part.startswith(("ffn_", "exp_", "post_attention_norm", "nextn.shared_head_norm"))
        return f"mtp.layers.{2 * (layer - layers) + second}.{known}"
    return f"{names.layers}.{layer}.{known}"
