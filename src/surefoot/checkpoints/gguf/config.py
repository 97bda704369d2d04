"""Rebuilds config.json and generation_config.json from a GGUF file.

Where the converter leaves a setting out, it has the value that llama.cpp assumes.
"""

import math
from collections.abc import Callable
from typing import Any

from surefoot.checkpoints.files import printable
from surefoot.checkpoints.gguf.header import Header
from surefoot.core.errors import CheckpointError
from surefoot.core.pooling import Method

Json = dict[str, Any]

_SIGMOID = 2  # As an `expert_gating_func`.
_POOLING_METHODS: dict[int, Method | None] = {0: None, 1: "mean", 2: "cls", 3: "last"}
_NULLABLE = ("q_lora_rank", "sliding_window")
_YARN_KEYS = {
    "yarn_truncate": "truncate",
    "yarn_ext_factor": "extrapolation_factor",
    "yarn_attn_factor": "attention_factor",
    "attn_factor": "attn_factor",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
}
_SAMPLING_KEYS = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}


def model_config(header: Header) -> Json:
    if header.architecture not in _FAMILIES:
        what = {"clip": "holds only a vision or audio encoder. Give the language model's file"}.get(
            header.architecture,
            f"is of the architecture {printable(header.architecture)}, which cannot be read from "
            f"GGUF. These can: {', '.join(_FAMILIES)}. Try the model's original repository",
        )
        raise CheckpointError(f"{header.path} {what}.")
    if header.find("general.type") == "adapter":
        raise CheckpointError(f"{header.path} holds an adapter, and not a model.")
    name, model_type, own_settings = _FAMILIES[header.architecture]
    names = {"architectures": [name], "model_type": model_type}
    try:
        settings = names | _decoder(header) | own_settings(header)
    except (ArithmeticError, LookupError, TypeError, ValueError) as error:
        raise CheckpointError(
            f"{header.path} is damaged: its metadata describes no model ({printable(error)})."
        ) from error
    # A null is left to the family's default, unless it has a meaning of its own.
    return _present(settings) | {key: settings[key] for key in _NULLABLE if key in settings}


def generation_config(header: Header) -> Json:
    return _present(
        {name: header.find(f"general.sampling.{key}") for key, name in _SAMPLING_KEYS.items()}
    )


def pooling_method(header: Header) -> Method | None:
    """A model that names one is meant to embed."""
    kind = header.get(".pooling_type", int, 0)
    if kind not in _POOLING_METHODS or any(name.startswith("cls.") for name in header.tensors):
        raise CheckpointError(
            f"{header.path} holds a reranker or a classifier, which cannot be read from GGUF. Use "
            "the model's original repository."
        )
    return _POOLING_METHODS[kind]


def _present(settings: Json) -> Json:
    return {key: value for key, value in settings.items() if value is not None}


def _layers(header: Header) -> range:
    """MTP heads are stored as further layers."""
    count = header.get(".block_count", int) - header.get(".nextn_predict_layers", int, 0)
    if not 0 < count <= len(header.tensors):
        raise ValueError(f"it has {count} layers and {len(header.tensors)} tensors")
    return range(count)


def _per_layer(header: Header, key: str) -> list[int]:
    value = header.find(key)
    values = value if isinstance(value, list) else [value] * len(_layers(header))
    return [values[layer] or 0 for layer in _layers(header)]


def _has(header: Header, name: str, layer: int | None = None) -> bool:
    """Whether this layer, or else any, has a tensor whose name starts so."""
    layers = _layers(header) if layer is None else [layer]
    starts = tuple(f"blk.{each}.{name}" for each in layers)
    return any(tensor.startswith(starts) for tensor in header.tensors)


def _precision(header: Header) -> str:
    """A quantized file may keep its embedding in F16, although its model overflows that."""
    types = {tensor.type.name for tensor in header.tensors.values()} - {"F32"}
    return "float32" if not types else "float16" if types == {"F16"} else "bfloat16"


def _head_size(header: Header) -> int:
    stated = header.get(".attention.key_length", int, 0)
    return stated or header.get(".embedding_length", int) // _heads(header)


def _heads(header: Header) -> int:
    return max(_per_layer(header, ".attention.head_count"))


def _decoder(header: Header) -> Json:
    """What all families have, in Llama's spelling."""
    return {
        "dtype": _precision(header),
        "vocab_size": header.tensor("token_embd.weight").shape[0],
        "hidden_size": header.get(".embedding_length", int),
        "intermediate_size": max(_per_layer(header, ".feed_forward_length")) or None,
        "num_hidden_layers": len(_layers(header)),
        "num_nextn_predict_layers": header.get(".nextn_predict_layers", int, 0),
        "num_attention_heads": _heads(header),
        "num_key_value_heads": max(_per_layer(header, ".attention.head_count_kv"))
        or _heads(header),
        "head_dim": _head_size(header),
        "rms_norm_eps": header.find(".attention.layer_norm_rms_epsilon"),
        "tie_word_embeddings": "output.weight" not in header.tensors,
        "attention_bias": _has(header, "attn_output.bias"),
        "mlp_bias": _has(header, "ffn_down.bias"),
        "max_position_embeddings": header.get(".context_length", int),
        "rope_parameters": _rope(header),
        "is_causal": header.find(".attention.causal"),
    }


def _rope(header: Header) -> Json:
    rope: Json = {"rope_type": "default", "rope_theta": header.get(".rope.freq_base", float, 1e4)}
    size = _head_size(header)
    if (rotated := header.get(".rope.dimension_count", int, size)) != size:
        rope["partial_rotary_factor"] = (rotated + 1e-9) / size  # Its product is rounded down.

    def divisors(name: str) -> list[float]:
        return list(header.tensor(f"{name}.weight").floats().tolist())

    kind, factor = header.find(".rope.scaling.type"), header.find(".rope.scaling.factor")
    original = {
        "original_max_position_embeddings": header.find(".rope.scaling.original_context_length")
    }
    if "rope_freqs.weight" in header.tensors:
        # All that is left of Llama 3's scaling. longrope is the type that takes any divisors.
        both = dict.fromkeys(("short_factor", "long_factor"), divisors("rope_freqs"))
        rope |= {"rope_type": "longrope", "attention_factor": 1.0} | both
    elif "rope_factors_long.weight" in header.tensors:
        rope |= {"rope_type": "longrope"} | original
        rope["attention_factor"] = header.find(".rope.scaling.attn_factor")
        rope |= {f"{each}_factor": divisors(f"rope_factors_{each}") for each in ("short", "long")}
    elif kind == "yarn":
        rope |= {"rope_type": kind, "factor": factor} | original
        rope |= {name: header.find(f".rope.scaling.{key}") for key, name in _YARN_KEYS.items()}
    elif kind != "none" and factor:
        rope |= {"rope_type": "linear", "factor": factor}
    return _present(rope)


def _experts(header: Header, count_key: str = "num_local_experts") -> Json:
    return {
        count_key: header.get(".expert_count", int),
        "num_experts_per_tok": header.get(".expert_used_count", int),
        "moe_intermediate_size": max(_per_layer(header, ".expert_feed_forward_length")) or None,
    }


def _sigmoid_experts(header: Header) -> Json:
    groups = header.get(".expert_group_count", int, 1) or 1
    return _experts(header, "n_routed_experts") | {
        "n_shared_experts": header.find(".expert_shared_count"),
        "first_k_dense_replace": header.get(".leading_dense_block_count", int, 0),
        "norm_topk_prob": header.get(".expert_weights_norm", bool, False),
        "routed_scaling_factor": header.get(".expert_weights_scale", float, 1.0),
        "n_group": groups,
        "topk_group": header.find(".expert_group_used_count") or groups,
    }


def _windows(header: Header, period: int) -> Json:
    """Unless the file says otherwise, the last layer of each `period` sees everything."""
    window = header.find(".attention.sliding_window") or None
    slides = header.find(".attention.sliding_window_pattern") or period
    if not isinstance(slides, list):
        slides = [(layer + 1) % slides for layer in _layers(header)]
    types = ["sliding_attention" if window and each else "full_attention" for each in slides]
    return {"sliding_window": window, "layer_types": types}


def _nothing(header: Header) -> Json:
    return {}


def _llama(header: Header) -> Json:
    """Mistral and Mixtral are stored as Llama, without their window."""
    if not header.find(".expert_count"):
        return {}
    return {"architectures": ["MixtralForCausalLM"], "model_type": "mixtral"} | _experts(header)


def _smollm3(header: Header) -> Json:
    pattern = header.find(".attention.rope_pattern")
    return {"no_rope_layers": pattern and list(map(int, pattern))}


def _phi3(header: Header) -> Json:
    return {
        "sliding_window": header.find(".attention.sliding_window") or None,
        "original_max_position_embeddings": header.find(".rope.scaling.original_context_length"),
    }


def _granite_moe(header: Header) -> Json:
    return _experts(header) | {
        "attention_multiplier": header.get(".attention.scale", float, _head_size(header) ** -0.5),
        "embedding_multiplier": header.find(".embedding_scale"),
        "residual_multiplier": header.find(".residual_scale"),
        "logits_scaling": header.find(".logit_scale"),
    }


def _qwen3_moe(header: Header) -> Json:
    return _experts(header, "num_experts") | {"norm_topk_prob": True}


def _qwen3_5(header: Header) -> Json:
    heads = header.get(".ssm.time_step_rank", int)
    return {
        "layer_types": [
            "linear_attention" if _has(header, "ssm_", layer) else "full_attention"
            for layer in _layers(header)
        ],
        "linear_conv_kernel_dim": header.get(".ssm.conv_kernel", int),
        "linear_key_head_dim": header.get(".ssm.state_size", int),
        "linear_value_head_dim": header.get(".ssm.inner_size", int) // heads,
        "linear_num_key_heads": header.get(".ssm.group_count", int),
        "linear_num_value_heads": heads,
        "partial_rotary_factor": 1.0,  # Unless the rope has its own.
    }


def _qwen3_5_moe(header: Header) -> Json:
    shared = header.get(".expert_shared_feed_forward_length", int)
    return _qwen3_5(header) | _qwen3_moe(header) | {"shared_expert_intermediate_size": shared}


def _nemotron_h(header: Header) -> Json:
    letters = {"ssm_": "M", "attn_output": "*", "ffn_gate_inp": "E", "ffn_up": "-"}
    pattern = [
        next((letter for name, letter in letters.items() if _has(header, name, layer)), "?")
        for layer in _layers(header)
    ]
    heads = header.get(".ssm.time_step_rank", int)
    return (_sigmoid_experts(header) if "E" in pattern else {}) | {
        "hybrid_override_pattern": "".join(pattern),
        "layer_norm_epsilon": header.find(".attention.layer_norm_rms_epsilon")
        or header.find(".attention.layer_norm_epsilon"),
        "mamba_num_heads": heads,
        "mamba_head_dim": header.get(".ssm.inner_size", int) // heads,
        "ssm_state_size": header.get(".ssm.state_size", int),
        "n_groups": header.get(".ssm.group_count", int),
        "conv_kernel": header.get(".ssm.conv_kernel", int),
        "use_conv_bias": _has(header, "ssm_conv1d.bias"),
        "moe_shared_expert_intermediate_size": header.find(".expert_shared_feed_forward_length"),
        "moe_latent_size": header.find(".moe_latent_size") or None,
        "rope_parameters": None,
    }


def _lfm2(header: Header) -> Json:
    kv_heads = _per_layer(header, ".attention.head_count_kv")
    return {
        "layer_types": ["full_attention" if heads else "conv" for heads in kv_heads],
        "norm_eps": header.get(".attention.layer_norm_rms_epsilon", float),
        "conv_L_cache": header.get(".shortconv.l_cache", int),
        "block_auto_adjust_ff_dim": False,
    }


def _glm4_moe(header: Header) -> Json:
    return _sigmoid_experts(header) | {
        "attention_bias": _has(header, "attn_q.bias") or _has(header, "attn_qkv.bias"),
        "use_qk_norm": _has(header, "attn_q_norm"),
        "partial_rotary_factor": 1.0,  # Unless the rope has its own.
    }


def _deepseek_v3(header: Header) -> Json:
    if not _has(header, "exp_probs_b") and header.find(".expert_gating_func") != _SIGMOID:
        raise CheckpointError(
            f"{header.path} is routed like DeepSeek-V2. Of deepseek2, only V3's kind is supported."
        )
    rotated, rope = header.get(".rope.dimension_count", int), _rope(header)
    rope.pop("partial_rotary_factor", None)
    if multiplier := header.find(".rope.scaling.yarn_log_multiplier"):
        rope |= dict.fromkeys(("mscale", "mscale_all_dim"), round(10 * multiplier, 7))
    # Older files give the heads' sizes in the usual keys, and newer ones the latent's.
    keys, values = (
        header.find(f".attention.{key}_mla") or header.get(f".attention.{key}", int)
        for key in ("key_length", "value_length")
    )
    return _sigmoid_experts(header) | {
        "num_key_value_heads": _heads(header),
        "head_dim": rotated,
        "kv_lora_rank": header.get(".attention.kv_lora_rank", int),
        "qk_rope_head_dim": rotated,
        "qk_nope_head_dim": keys - rotated,
        "v_head_dim": values,
        "rope_parameters": rope,
        "q_lora_rank": header.find(".attention.q_lora_rank") or None,
    }


def _gemma(header: Header, full_rope: Json) -> Json:
    local = {"rope_type": "default", "rope_theta": header.get(".rope.freq_base_swa", float, 1e4)}
    return _windows(header, 6) | {
        "final_logit_softcapping": header.find(".final_logit_softcapping") or None,
        "rope_parameters": {"full_attention": full_rope, "sliding_attention": local},
    }


def _gemma3(header: Header) -> Json:
    header.get(".rope.freq_base", float)  # Ollama's own files lack it, and the rope's scaling too.
    is_27b = len(_layers(header)) == 62  # The only size whose scale is not that of its heads.
    size = header.get(".embedding_length", int) // _heads(header) if is_27b else _head_size(header)
    return _gemma(header, _rope(header)) | {"query_pre_attn_scalar": size}


def _gemma4(header: Header) -> Json:
    # The frequencies that do not turn are divided by 1e30.
    turning = header.tensor("rope_freqs.weight").floats() < 1e20
    rope = {"rope_type": "proportional", "partial_rotary_factor": float(turning.mean())}
    settings = _gemma(header, rope | {"rope_theta": header.get(".rope.freq_base", float)})
    kv_heads = dict(
        zip(settings["layer_types"], _per_layer(header, ".attention.head_count_kv"), strict=True)
    )
    widths = _per_layer(header, ".feed_forward_length")
    full = settings["layer_types"].index("full_attention")
    if _has(header, "ffn_gate_inp"):
        settings |= _experts(header, "num_experts") | {"enable_moe_block": True}
        settings["top_k_experts"] = settings.pop("num_experts_per_tok")
    if own_inputs := header.tensors.get("per_layer_token_embd.weight"):
        settings["vocab_size_per_layer_input"] = own_inputs.shape[0]
    return settings | {
        "head_dim": header.get(".attention.key_length_swa", int),
        "global_head_dim": _head_size(header),
        "num_key_value_heads": kv_heads["sliding_attention"],
        "num_global_key_value_heads": kv_heads["full_attention"],
        "attention_k_eq_v": _has(header, "attn_k.", full) and not _has(header, "attn_v.", full),
        "num_kv_shared_layers": header.get(".attention.shared_kv_layers", int, 0),
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] != widths[0],
        "hidden_size_per_layer_input": header.get(".embedding_length_per_layer_input", int, 0),
    }


def _muse_glimmer(header: Header) -> Json:
    settings, theta = _windows(header, 4), header.get(".rope.freq_base", float)
    return settings | {
        "layer_rope_theta": [theta * (t == "sliding_attention") for t in settings["layer_types"]],
        # The converter makes up norms for q and k, to carry this factor.
        "qk_scale_factor": float(str(header.tensor("blk.0.attn_q_norm.weight").floats()[0])),
        "output_multiplier": header.get(".logit_scale", float),
        "final_logit_softcapping": header.get(".final_logit_softcapping", float),
    }


def _gpt_oss(header: Header) -> Json:
    rope = {"truncate": False} | _rope(header)
    return _experts(header) | _windows(header, 2) | {"rope_parameters": rope}


def _gpt2(header: Header) -> Json:
    return {
        "n_positions": header.tensor("position_embd.weight").shape[0],
        "n_embd": header.get(".embedding_length", int),
        "n_layer": len(_layers(header)),
        "n_head": _heads(header),
        "n_inner": header.tensor("blk.0.ffn_up.weight").shape[0],
        "layer_norm_epsilon": header.get(".attention.layer_norm_epsilon", float),
    }


def _gpt_neox(header: Header) -> Json:
    return {
        "layer_norm_eps": header.get(".attention.layer_norm_epsilon", float),
        "use_parallel_residual": header.get(".use_parallel_residual", bool, True),
        "rotary_pct": 1.0,  # Unless the rope has its own.
    }


def _bert(header: Header) -> Json:
    types = header.tensors.get("token_types.weight")
    return {
        "max_position_embeddings": header.tensor("position_embd.weight").shape[0],
        "type_vocab_size": math.prod(types.shape[:-1]) if types else 0,
        "is_causal": None,  # That is for decoders to deny.
        "layer_norm_eps": header.get(".attention.layer_norm_epsilon", float),
    }


# For each `general.architecture`: the class in transformers, its `model_type`, and its settings.
_FAMILIES: dict[str, tuple[str, str, Callable[[Header], Json]]] = {
    "llama": ("LlamaForCausalLM", "llama", _llama),
    "qwen2": ("Qwen2ForCausalLM", "qwen2", _nothing),
    "qwen3": ("Qwen3ForCausalLM", "qwen3", _nothing),
    "qwen3moe": ("Qwen3MoeForCausalLM", "qwen3_moe", _qwen3_moe),
    "qwen3vl": ("Qwen3ForCausalLM", "qwen3", _nothing),  # Its file holds only the language model.
    "qwen3vlmoe": ("Qwen3MoeForCausalLM", "qwen3_moe", _qwen3_moe),
    "qwen3next": ("Qwen3NextForCausalLM", "qwen3_next", _qwen3_5_moe),
    "qwen35": ("Qwen3_5ForCausalLM", "qwen3_5_text", _qwen3_5),
    "qwen35moe": ("Qwen3_5MoeForCausalLM", "qwen3_5_moe_text", _qwen3_5_moe),
    "nemotron_h": ("NemotronHForCausalLM", "nemotron_h", _nemotron_h),
    "nemotron_h_moe": ("NemotronHForCausalLM", "nemotron_h", _nemotron_h),
    "lfm2": ("Lfm2ForCausalLM", "lfm2", _lfm2),
    "glm4moe": ("Glm4MoeForCausalLM", "glm4_moe", _glm4_moe),
    "deepseek2": ("DeepseekV3ForCausalLM", "deepseek_v3", _deepseek_v3),
    "minimax-m2": ("MiniMaxM2ForCausalLM", "minimax_m2", _experts),
    "granitemoe": ("GraniteMoeForCausalLM", "granitemoe", _granite_moe),
    "smollm3": ("SmolLM3ForCausalLM", "smollm3", _smollm3),
    "phi3": ("Phi3ForCausalLM", "phi3", _phi3),
    "gemma3": ("Gemma3ForCausalLM", "gemma3_text", _gemma3),
    "gemma4": ("Gemma4ForCausalLM", "gemma4_text", _gemma4),
    "muse-glimmer": ("MuseGlimmerForConditionalGeneration", "muse_glimmer_text", _muse_glimmer),
    "gpt-oss": ("GptOssForCausalLM", "gpt_oss", _gpt_oss),
    "gpt2": ("GPT2LMHeadModel", "gpt2", _gpt2),
    "gptneox": ("GPTNeoXForCausalLM", "gpt_neox", _gpt_neox),
    "bert": ("BertModel", "bert", _bert),
}
