"""Writes tiny models as GGUF files, as llama.cpp's converter and quantizer would.

    path, twin = gguf_writer.shared("qwen3", "Q4_K_M")

The package cannot quantize most types, so blocks are drawn at random. `twin` is the folder of the
same model for transformers, with the values that the package reads from those blocks.
"""

import functools
import json
import re
import shutil

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from safetensors.torch import load_file, save_file

from tests import tiny, tiny_heads

_HEADS = {"head_dim": 64}
_SHARED = _HEADS | {"shared_expert_intermediate_size": 256, "mlp_only_layers": []}
_DELTA_NET = _SHARED | {"linear_value_head_dim": 64, "rope_parameters": None}
_GEMMA_4 = _HEADS | {"global_head_dim": 128}
_LLAMA_3 = {"rope_type": "llama3", "rope_theta": 1e4, "original_max_position_embeddings": 32}
_LLAMA_3 |= {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 8.0}
_YARN |= {"original_max_position_embeddings": 64}

# Each family's architecture, and settings that fill whole blocks and that GGUF can express.
FAMILIES = {
    "llama": ("llama", {"rope_parameters": _LLAMA_3}),
    "gpt2": ("gpt2", {"n_embd": 256, "n_inner": 1024}),
    "qwen2": ("qwen2", {"rope_parameters": _YARN}),
    "qwen3": ("qwen3", _HEADS),
    "qwen3_moe": ("qwen3moe", _HEADS | {"mlp_only_layers": [], "num_hidden_layers": 2}),
    "mistral": ("llama", {"sliding_window": None}),
    "mixtral": ("llama", {}),
    "phi3": ("phi3", {"num_attention_heads": 16}),
    "gemma3": (
        "gemma3",
        _HEADS
        | {"query_pre_attn_scalar": 64, "sliding_window_pattern": 6, "num_hidden_layers": 6}
        | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    ),
    "qwen3_5": ("qwen35", _DELTA_NET),
    "qwen3_5_moe": ("qwen35moe", _DELTA_NET),
    "qwen3_next": ("qwen3next", _DELTA_NET),
    "nemotron_h": (
        "nemotron_h_moe",
        _HEADS | {"mamba_head_dim": 64, "moe_shared_expert_intermediate_size": 256},
    ),
    "lfm2": ("lfm2", {"intermediate_size": 380}),
    "smollm3": ("smollm3", {}),
    "granitemoe": ("granitemoe", {}),
    "gpt_neox": ("gptneox", {}),
    "glm4_moe": ("glm4moe", _HEADS),
    "minimax_m2": ("minimax-m2", _HEADS),
    "gemma4": ("gemma4", _GEMMA_4),
    "gemma4_e": (
        "gemma4",
        _GEMMA_4 | {"hidden_size_per_layer_input": 256, "vocab_size_per_layer_input": 400},
    ),
    "muse_glimmer": ("muse-glimmer", _HEADS | {"post_norm_eps": 1e-8, "num_hidden_layers": 4}),
    "gpt_oss": ("gpt-oss", _HEADS),
    "deepseek_v3": (
        "deepseek2",
        {"q_lora_rank": 256, "kv_lora_rank": 256, "v_head_dim": 64, "qk_nope_head_dim": 32}
        | {"rope_parameters": _YARN | {"mscale": 0.7, "mscale_all_dim": 0.7}},
    ),
}
# Where a block has float16 scales. In the other types, any byte may be anything.
_HALVES = {"Q4_0": [0], "Q8_0": [0], "Q5_0": [0], "Q4_1": [0, 2], "Q5_1": [0, 2], "Q3_K": [108]}
_HALVES |= {"Q4_K": [0, 2], "Q5_K": [0, 2], "Q6_K": [208], "Q2_K": [80, 82]}
_HALVES |= {"IQ4_NL": [0], "IQ4_XS": [0], "IQ2_XS": [0]}
TUNED = ("Q4_0", "Q8_0", "Q4_K", "Q5_K", "Q6_K", "IQ4_XS", "IQ4_NL", "MXFP4", "NVFP4")
WIDENED = ("Q4_1", "Q5_0", "Q5_1", "Q3_K")
AS_FLOATS = ("Q2_K", "IQ2_XS")
_STAYS_F32 = re.compile(r"norm|\.bias|gate_inp|conv1d|conv\.conv|position_embd|ssm_[ad]$")


def source(family):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "moe_intermediate_size": 256}
    return _source(family, json.dumps(({} if family == "gpt2" else sizes) | FAMILIES[family][1]))


@functools.cache
def _source(family, settings):
    return tiny.build(tiny.scratch_folder() / family, family, **json.loads(settings))


@functools.cache
def shared(family="llama", kind="Q4_K_M", mtp=False, **options):
    """The file and its twin, once per process. Do not change them."""
    folder = tiny_heads.with_mtp(source(family)) if mtp else source(family)
    path = tiny.scratch_folder() / f"tiny-{family}-{kind}.gguf"
    return convert(folder, path, FAMILIES[family][0], kind, **options)


def random_blocks(kind, shape, spread=1.0, seed=0):
    """`[..., bytes]`, of weights that are about as large as `spread`, and centred."""
    size, width = gguf.GGML_QUANT_SIZES[Type[kind]]
    random = np.random.default_rng(seed)
    blocks = random.integers(256, size=(np.prod(shape) // size, width), dtype=np.uint8)
    if kind in ("MXFP4", "NVFP4"):
        scales = blocks[:, : width // 9 or 1]
        typical = 124 + np.log2(spread) if kind == "MXFP4" else 8 * (5 + np.log2(spread))
        scales[:] = scales % 3 + max(round(typical), 1)
        return blocks.reshape(*shape[:-1], -1)

    def values(*scales):
        for at, scale in zip(_HALVES[kind], scales, strict=False):
            halves = np.broadcast_to(scale, (len(blocks), 1)).astype(np.float16)
            blocks[:, at : at + 2] = halves.view(np.uint8)
        return gguf.dequantize(blocks, Type[kind])

    ratio = 0
    if len(_HALVES[kind]) == 2:
        ratio = -values(1, 0).mean(1, keepdims=True) / values(0, 1).mean(1, keepdims=True)
    scales = spread / values(1, ratio).std() * random.uniform(0.7, 1.3, (len(blocks), 1))
    values(scales, scales * ratio)
    return blocks.reshape(*shape[:-1], -1)


def _type_of(name, shape, kind):
    if len(shape) < 2 or _STAYS_F32.search(name):
        return "F32"
    if kind == "Q4_K_M":  # Its mix, with the fallback for rows that are not whole blocks.
        kind = "Q6_K" if re.search(r"^output|0\.attn_v\.|0\.ffn_down", name) else "Q4_K"
    elif kind == "mixed":  # Gate and up projections differ too.
        kind = (*TUNED, *WIDENED)[sum(name.encode()) % (len(TUNED) + len(WIDENED))]
    return kind if shape[-1] % gguf.GGML_QUANT_SIZES[Type[kind]][0] == 0 else "Q5_0"


def convert(folder, path, architecture, kind="F32", parts=1, fused=False, metadata=(), extra=()):
    """`fused` is like --fuse-qkv and --fuse-gate-up-exps. `metadata` may drop a key, with None."""
    config = json.loads((folder / "config.json").read_text())
    config |= config.get("text_config", {})
    stored = {name: t.float() for name, t in load_file(folder / "model.safetensors").items()}
    # Each weight's number goes through the converter in its place, so that values can go back.
    weights = torch.cat([tensor.flatten() for tensor in stored.values()])
    numbers = torch.arange(len(weights)).split([tensor.numel() for tensor in stored.values()])
    numbers = {name: n.view(stored[name].shape) for name, n in zip(stored, numbers, strict=True)}

    tensors = dict(_made_up(architecture, config)) | dict(extra)
    for name, places in _rearranged(architecture, config, numbers, fused).items():
        values, own = weights[places].numpy(), _type_of(name, places.shape, kind)
        if own in ("F32", "F16", "BF16"):
            data = gguf.quantize(_folded(architecture, name, values), Type[own])
        else:
            data = random_blocks(own, places.shape, values.std(), seed=int(places.flatten()[0]))
        if own != "F32":
            weights[places] = torch.tensor(gguf.dequantize(data, Type[own]))
        tensors[name] = data, own
    twin = shutil.copytree(folder, path.with_suffix(""))
    changed = {name: weights[places] for name, places in numbers.items()}
    save_file(changed, twin / "model.safetensors", {"format": "pt"})

    settings = {f"{architecture}.{k}": v for k, v in _settings(architecture, config).items()}
    settings |= _vocabulary(config["vocab_size"]) | dict(metadata)
    return write(path, architecture, settings, tensors, parts), twin


def write(path, architecture, settings, tensors, parts=1):
    """Returns the first file. `tensors` has each one's data and type."""
    most = -(-len(tensors) // parts) if parts > 1 else 0
    writer = gguf.GGUFWriter(path, architecture, split_max_tensors=most)
    for key, value in settings.items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, (data, kind) in tensors.items():
        writer.add_tensor(name, data, raw_dtype=Type[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(path)[0]


def _vocabulary(size):
    described = json.loads(tiny.tokenizer().backend_tokenizer.to_str())
    added = {token["id"]: 3 if token["special"] else 4 for token in described["added_tokens"]}
    tokens = tiny.tokenizer().convert_ids_to_tokens(range(tiny.VOCAB_SIZE))
    padding = range(len(tokens), size)
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": tokens + [f"[PAD{id}]" for id in padding],
        "tokenizer.ggml.token_type": [added.get(id, 1) for id in range(len(tokens))]
        + [5] * len(padding),
        "tokenizer.ggml.merges": [" ".join(pair) for pair in described["model"]["merges"]],
        "tokenizer.ggml.eos_token_id": tiny.EOS_ID,
        "tokenizer.chat_template": tiny.CHAT_TEMPLATE,
    }


def _folded(architecture, name, values):
    if name.endswith("ssm_a"):
        return -np.exp(values)
    adds_one = architecture.startswith(("gemma3", "qwen35", "qwen3next"))
    adds_one |= architecture == "muse-glimmer" and name.startswith("blk")
    return values + (adds_one and name.endswith("norm.weight") and "ssm" not in name)


def _made_up(architecture, config):
    """The tensors that carry settings."""
    rope, made = config.get("rope_parameters") or {}, {}
    if rope.get("rope_type") == "llama3":
        size = config["head_dim"]
        turns = rope["rope_theta"] ** -(np.arange(0, size, 2) / size) / (2 * np.pi)
        turns *= rope["original_max_position_embeddings"]
        kept = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
        made["rope_freqs"] = 1 / (kept + (1 - kept) / rope["factor"])
    elif rope.get("rope_type") == "longrope":
        made = {f"rope_factors_{each}": rope[f"{each}_factor"] for each in ("long", "short")}
    elif architecture == "gemma4":
        made["rope_freqs"] = [1] * 16 + [1e30] * 48
    elif architecture == "muse-glimmer":
        for layer in range(config["num_hidden_layers"]):
            made[f"blk.{layer}.attn_q_norm"] = [config["qk_scale_factor"]] * config["head_dim"]
            made[f"blk.{layer}.attn_k_norm"] = [1] * config["head_dim"]
    return ((f"{name}.weight", (np.float32(values), "F32")) for name, values in made.items())


_RENAMED = {
    r"^(model\.)?language_model\.": "model.",
    r"\.dt_bias$": ".ssm_dt.bias",
    r"\.(\w*)e_score_correction_bias$": ".exp_probs_b.bias",
    r"\.sinks$": ".attn_sinks.weight",
    r"\.layer_scalar$": ".layer_output_scale.weight",
    r"\.router\.scale$": ".ffn_gate_inp.scale",
    r"\.router\.per_expert_scale$": ".ffn_down_exps.scale",
    r"\.(input_linear.weight|experts\.gate_up_proj)$": ".ffn_gate_up_exps.weight",
    r"\.(output_linear.weight|experts\.down_proj)$": ".ffn_down_exps.weight",
    r"\.experts\.(gate_up|down)_proj_bias$": r".ffn_\1_exps.bias",
    r"\.experts\.(\d+)\.(w1|gate_proj)\.": r".ffn_gate_exps.\1.",
    r"\.experts\.(\d+)\.(w3|up_proj)\.": r".ffn_up_exps.\1.",
    r"\.experts\.(\d+)\.(w2|down_proj)\.": r".ffn_down_exps.\1.",
    r"^.*layers\.(\d+)\b.*\.((ssm|exp|attn|ffn|layer_output)_\w+(\.\d+)?\.\w+)$": r"blk.\1.\2",
}
_MTP = {"fc": "eh_proj", "pre_fc_norm_embedding": "enorm", "pre_fc_norm_hidden": "hnorm"}
_MTP |= {"norm": "shared_head.norm"}


def _renamed(architecture, config, numbers):
    """By the package's own table, where that knows the name."""
    if architecture == "muse-glimmer":  # Newer than the package. Its gate is like Qwen3.5's z.
        architecture = "gemma3"
    key = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    table, layers = gguf.get_tensor_name_map(key, 8), config.get("num_hidden_layers")
    for name, places in numbers.items():
        if "vision" in name:
            continue
        if name.startswith("mtp."):
            part, _, ending = name.removeprefix("mtp.").removeprefix("layers.0.").rpartition(".")
            name = f"model.layers.{layers}.{_MTP.get(part, part)}.{ending}"
        name = name.replace("self_attn.gate_proj", "attn_gate")
        name = re.sub(r"\.(eh_proj|enorm|hnorm|shared_head)\.(norm\.)?", r".NEXTN.\1.", name)
        for pattern, replacement in _RENAMED.items():
            name = re.sub(pattern, replacement, name)
        if found := re.search(r"(\d+)\.NEXTN\.(.*)", name):
            name = f"blk.{found[1]}.nextn.{found[2].replace('head.', 'head_norm.')}"
        elif name == "lm_head.weight":
            name = "output.weight"
        yield table.get_name(name, (".weight", ".bias")) or name, places


def _rearranged(architecture, config, numbers, fused):
    tensors = dict(_renamed(architecture, config, numbers))

    def each(pattern):
        """Takes the tensors out. Yields the start of the name, its ending, and the tensor."""
        for name in list(tensors):
            if found := re.fullmatch(rf"(blk\.\d+\.){pattern}(\.\w+)?", name):
                yield found[1], found[found.re.groups] or "", tensors.pop(name)

    def change(stem, function):
        for layer, ending, tensor in each(stem):
            tensors[layer + stem + ending] = function(tensor)

    def swap(tensor, *sizes):
        """Swaps the second and the third of these axes, into which the first is split."""
        return tensor.unflatten(0, sizes).transpose(1, 2).flatten(0, len(sizes) - 1)

    def join(whole, *stems, axis=0):
        for name in [name for name in tensors if f".{stems[0]}." in name]:
            names = [name.replace(stems[0], stem) for stem in stems]
            if all(each in tensors for each in names):
                parts = [tensors.pop(each) for each in names]
                tensors[name.replace(stems[0], whole)] = torch.cat(parts, axis)

    for name in [name for name in tensors if "_exps.0." in name]:
        names = [other for other in tensors if other.startswith(name.partition(".0.w")[0] + ".")]
        experts = [tensors.pop(name.replace("exps.0.", f"exps.{i}.")) for i in range(len(names))]
        tensors[name.replace("exps.0.", "exps.")] = torch.stack(experts)
    if architecture == "gpt-oss":
        for stem in ("ffn_gate_up_exps", "ffn_down_exps"):
            change(stem, lambda t: t.mT if t.ndim == 3 else t)
        change("ffn_gate_up_exps", lambda t: torch.cat([t[:, ::2], t[:, 1::2]], 1))
    if architecture != "gemma4":
        for layer, ending, tensor in each("ffn_gate_up_exps"):
            for stem, half in zip(("gate", "up"), tensor.chunk(2, 1), strict=True):
                tensors[f"{layer}ffn_{stem}_exps{ending}"] = half

    heads = config.get("num_attention_heads")
    if architecture in ("llama", "smollm3", "granitemoe", "muse-glimmer", "nemotron_h_moe"):
        change("attn_q", lambda t: swap(t, heads, 2, -1))
        change("attn_k", lambda t: swap(t, config["num_key_value_heads"], 2, -1))
    if architecture == "gptneox":
        change("attn_qkv", lambda t: swap(t, 1, heads, 3, -1))
    if architecture == "gpt2":
        for stem in ("attn_qkv", "attn_output", "ffn_up", "ffn_down"):
            change(stem, torch.Tensor.t)
    for layer, _, tensor in each("attn_kv_b"):
        sizes = config["qk_nope_head_dim"], config["v_head_dim"]
        keys, tensors[f"{layer}attn_v_b.weight"] = tensor.unflatten(0, (heads, -1)).split(sizes, 1)
        tensors[f"{layer}attn_k_b.weight"] = keys.mT

    for stem in ("ssm_conv1d", "shortconv.conv"):
        change(stem, torch.squeeze)
    if architecture == "nemotron_h_moe":
        change("ssm_a", lambda t: t[:, None])
        change("ssm_d", lambda t: t[:, None])
        change("ssm_norm", lambda t: t.view(config["n_groups"], -1))
    if key_heads := config.get("linear_num_key_heads"):
        keys = key_heads * config["linear_key_head_dim"]
        per_key = config["linear_num_value_heads"] // key_heads
        for layer, _, tensor in each("ssm_in"):
            sizes = [keys // key_heads] * 2 + [per_key * config["linear_value_head_dim"]] * 2
            *qkv, z = (
                t.flatten(0, 1) for t in tensor.unflatten(0, (key_heads, -1)).split(sizes, 1)
            )
            tensors |= {f"{layer}attn_qkv.weight": torch.cat(qkv), f"{layer}attn_gate.weight": z}
    if architecture.startswith("qwen35"):

        def tiled(tensor):
            return swap(tensor, 1, key_heads, per_key, -1)

        for stem in ("attn_gate", "ssm_alpha", "ssm_beta", "ssm_a", "ssm_dt"):
            change(stem, tiled)
        for stem in ("attn_qkv", "ssm_conv1d"):
            change(stem, lambda t: torch.cat([t[: 2 * keys], tiled(t[2 * keys :])]))
        change("ssm_out", lambda t: tiled(t.T).T)
    if architecture == "qwen35":
        join("attn_qkv_gate", "attn_qkv", "attn_gate")
        join("ssm_beta_alpha", "ssm_beta", "ssm_alpha")
    if fused:
        join("attn_qkv", "attn_q", "attn_k", "attn_v")
        join("ffn_gate_up_exps", "ffn_gate_exps", "ffn_up_exps", axis=1)
    return {name: tensor.contiguous() for name, tensor in tensors.items()}


# For each key of the metadata, those of config.json that it may come from.
_KEYS = {
    "block_count": "num_hidden_layers n_layer",
    "context_length": "max_position_embeddings n_positions",
    "embedding_length": "hidden_size n_embd",
    "feed_forward_length": "intermediate_size n_inner",
    "attention.head_count": "num_attention_heads n_head",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps norm_eps",
    "attention.layer_norm_epsilon": "layer_norm_eps layer_norm_epsilon",
    "attention.sliding_window": "sliding_window",
    "attention.scale": "attention_multiplier",
    "attention.shared_kv_layers": "num_kv_shared_layers",
    "attention.q_lora_rank": "q_lora_rank",
    "attention.kv_lora_rank": "kv_lora_rank",
    "attention.value_length_mla": "v_head_dim",
    "embedding_length_per_layer_input": "hidden_size_per_layer_input",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling output_multiplier",
    "final_logit_softcapping": "final_logit_softcapping",
    "use_parallel_residual": "use_parallel_residual",
    "expert_count": "num_local_experts num_experts n_routed_experts",
    "expert_used_count": "num_experts_per_tok top_k_experts",
    "expert_group_count": "n_group",
    "expert_group_used_count": "topk_group",
    "expert_shared_count": "n_shared_experts",
    "expert_weights_scale": "routed_scaling_factor",
    "expert_weights_norm": "norm_topk_prob",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": (
        "shared_expert_intermediate_size moe_shared_expert_intermediate_size"
    ),
    "leading_dense_block_count": "first_k_dense_replace",
    "ssm.conv_kernel": "linear_conv_kernel_dim conv_kernel",
    "ssm.state_size": "linear_key_head_dim ssm_state_size",
    "ssm.group_count": "linear_num_key_heads n_groups",
    "ssm.time_step_rank": "linear_num_value_heads mamba_num_heads",
    "shortconv.l_cache": "conv_L_cache",
    "rope.freq_base": "rope_theta",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
}


def _settings(architecture, config):
    ropes = config.get("rope_parameters") or {}
    config = config | ropes.get("full_attention", ropes)
    settings = {
        key: next((config[name] for name in names.split() if config.get(name) is not None), None)
        for key, names in _KEYS.items()
    }
    layers = config.get("layer_types") or config.get("layers_block_type") or []
    size = (
        config.get("head_dim") or settings["embedding_length"] // settings["attention.head_count"]
    )
    settings["block_count"] = len(layers) or settings["block_count"]
    settings["rope.dimension_count"] = int(size * (config.get("partial_rotary_factor") or 1))
    settings["rope.freq_base_swa"] = ropes.get("sliding_attention", {}).get("rope_theta")
    if config.get("rope_type") in ("yarn", "linear"):
        settings["rope.scaling.type"] = config["rope_type"]
        settings["rope.scaling.factor"] = config["factor"]
    if config.get("mtp_num_hidden_layers") or config.get("num_nextn_predict_layers"):
        settings |= {"block_count": settings["block_count"] + 1, "nextn_predict_layers": 1}
    if heads := settings["ssm.time_step_rank"]:
        width = config.get("linear_value_head_dim") or config["mamba_head_dim"]
        settings["ssm.inner_size"] = heads * width
    if architecture in ("gemma4", "muse-glimmer"):
        settings["attention.sliding_window_pattern"] = [t == "sliding_attention" for t in layers]
    if architecture == "gemma4":
        full = next(iter(config["per_layer_config"].values()))
        kv_heads = config["num_key_value_heads"]
        by_type = {"full_attention": full.get("num_key_value_heads", kv_heads)}
        first_wide = len(layers) - config["num_kv_shared_layers"] * config["use_double_wide_mlp"]
        settings |= {
            "attention.key_length": full["head_dim"],
            "attention.key_length_swa": size,
            "attention.head_count_kv": [by_type.get(each, kv_heads) for each in layers],
            "feed_forward_length": [256 << (i >= first_wide) for i in range(len(layers))],
            "rope.dimension_count": full["head_dim"],
        }
    if architecture == "lfm2":
        kv_heads = [config["num_key_value_heads"] * (each != "conv") for each in layers]
        settings |= {"attention.head_count_kv": kv_heads, "feed_forward_length": 256}
    if architecture == "smollm3":
        settings["attention.rope_pattern"] = list(map(bool, config["no_rope_layers"]))
    if architecture == "deepseek2":
        settings |= {
            "attention.head_count_kv": 1,
            "attention.key_length": config["kv_lora_rank"] + config["qk_rope_head_dim"],
            "attention.key_length_mla": config["qk_nope_head_dim"] + config["qk_rope_head_dim"],
            "rope.dimension_count": config["qk_rope_head_dim"],
            "rope.scaling.yarn_log_multiplier": 0.1 * config["mscale_all_dim"],
        }
    return settings
