"""Tiny random checkpoints, saved by transformers itself. Importing this module is cheap.

    folder = tiny.build(tmp_path / "target", "qwen3", dtype="bfloat16", context=128)
    draft = tiny.build_draft(tmp_path / "draft", folder)

Without a fixture's folder, `tiny.shared(...)` builds each distinct checkpoint once per process.
"""

import atexit
import functools
import itertools
import json
import shutil
import tempfile
from pathlib import Path

VOCAB_SIZE = 400  # Of the tokenizer; a model may pad it.
EOS, EOS_ID = "<|im_end|>", 2
SPECIAL_TOKENS = ("<|endoftext|>", "<|im_start|>", EOS)  # Ids 0, 1 and 2.
MARKUP_TOKENS = ("<tool_call>", "</tool_call>", "<think>", "</think>")  # The last ids; not special.

CHAT_TEMPLATE = """\
{%- if tools %}
    {{- '<|im_start|>system\\n<tools>\\n' }}
    {%- for tool in tools %}{{ tool | tojson }}{{ '\\n' }}{% endfor %}
    {{- '</tools>\\nCall one in <tool_call></tool_call>.<|im_end|>\\n' }}
{%- endif %}
{%- for message in messages %}
    {{- '<|im_start|>' + message.role + '\\n' + (message.content or '') }}
    {%- for call in message.tool_calls or [] %}
        {{- '<tool_call>\\n{"name": "' + call.function.name + '", "arguments": ' }}
        {{- call.function.arguments | tojson }}{{ '}\\n</tool_call>' }}
    {%- endfor %}
    {{- '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"""

CORPUS = """\
The sky is blue, and the quick brown fox jumps over the lazy dog. Hello world, hello there!
Once upon a time there was a little goat that lived in the mountains and never lost its footing.
The system tells the assistant what the user wants, and then the assistant answers the question.
{"name": "get_weather", "arguments": {"city": "Paris", "count": 7, "sunny": true, "rain": null}}
One two three four five six seven eight nine ten. 안녕하세요 안녕 🙂 🙂 café café
"""

_EMBEDDINGS = ("embed_tokens.weight", "embeddings.weight", "embed_in.weight", "wte.weight")
_OUTPUTS = ("lm_head.weight", "embed_out.weight")

_DECODER = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "tie_word_embeddings": False,
}

_DELTA_NET = _DECODER | {
    "head_dim": 32,
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]},
}
_SHARED_EXPERT = {
    "num_experts": 6,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 64,
}
_GEMMA_4 = _DECODER | {
    "head_dim": 16,
    "global_head_dim": 32,
    "sliding_window": 24,
    "layer_types": ["sliding_attention", "full_attention"],
    "tie_word_embeddings": True,
    "final_logit_softcapping": 6.0,
}
_MUSE_TOWER = {
    "vision_config": {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 0}
    | {"num_attention_heads": 1, "patch_size": 2, "pos_emb_height": 2, "pos_emb_width": 2},
    "out_hidden_size": 128,
    "projector_hidden_size": 32,
}

# Each family's `model_type`, and a config with the quirks of its real models.
_CONFIGS = {
    "llama": ("llama", _DECODER),
    "gpt2": ("gpt2", {"n_embd": 64, "n_layer": 2, "n_head": 4}),
    "qwen2": ("qwen2", _DECODER | {"sliding_window": 8, "use_sliding_window": False}),
    "qwen3": ("qwen3", _DECODER | {"head_dim": 32}),
    "qwen3_moe": (
        "qwen3_moe",
        _DECODER
        | {"head_dim": 32, "num_experts": 6, "num_experts_per_tok": 3, "norm_topk_prob": True}
        | {"moe_intermediate_size": 32, "num_hidden_layers": 3, "mlp_only_layers": [1]},
    ),
    "mistral": ("mistral", _DECODER | {"sliding_window": 24}),
    "mixtral": ("mixtral", _DECODER | {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "phi3": (
        "phi3",
        _DECODER
        | {
            "original_max_position_embeddings": 32,
            "rope_parameters": {
                "rope_type": "longrope",
                "rope_theta": 10000.0,
                "short_factor": [1.0 + 0.05 * i for i in range(8)],
                "long_factor": [1.0 + 1.5 * i for i in range(8)],
            },
        },
    ),
    "gemma3": (
        "gemma3_text",
        _DECODER
        | {"head_dim": 32, "query_pre_attn_scalar": 24, "tie_word_embeddings": True}
        | {"num_hidden_layers": 3, "sliding_window": 24, "sliding_window_pattern": 2},
    ),
    "qwen3_5": ("qwen3_5_text", _DELTA_NET),
    "qwen3_5_moe": ("qwen3_5_moe_text", _DELTA_NET | _SHARED_EXPERT),
    "qwen3_next": (
        "qwen3_next",
        _DELTA_NET | _SHARED_EXPERT | {"mlp_only_layers": [1], "rope_parameters": None},
    ),
    "nemotron_h": (
        "nemotron_h",
        _DECODER
        | {"hybrid_override_pattern": "M-*ME", "num_hidden_layers": 5, "head_dim": 32}
        | {"mamba_num_heads": 4, "mamba_head_dim": 32, "ssm_state_size": 16, "n_groups": 2}
        | {"n_routed_experts": 8, "num_experts_per_tok": 3, "n_group": 4, "topk_group": 2}
        | {"moe_intermediate_size": 32, "moe_shared_expert_intermediate_size": 64}
        | {"routed_scaling_factor": 1.25, "chunk_size": 32},
    ),
    "lfm2": (
        "lfm2",
        _DECODER
        | {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]}
        | {"intermediate_size": 180, "block_multiple_of": 128},
    ),
    "smollm3": (
        "smollm3",
        _DECODER
        | {"num_hidden_layers": 3, "no_rope_layer_interval": 2, "tie_word_embeddings": True},
    ),
    "granitemoe": (
        "granitemoe",
        _DECODER
        | {"num_local_experts": 6, "num_experts_per_tok": 3, "intermediate_size": 32}
        | {"embedding_multiplier": 1.5, "attention_multiplier": 0.2}
        | {"residual_multiplier": 0.6, "logits_scaling": 1.2},
    ),
    "gpt_neox": (
        "gpt_neox",
        {key: value for key, value in _DECODER.items() if key != "num_key_value_heads"},
    ),
    "glm4_moe": (
        "glm4_moe",
        _DECODER
        | {"head_dim": 32, "attention_bias": True, "use_qk_norm": True, "num_mtp_layers": 0}
        | {"n_routed_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
        | {"routed_scaling_factor": 1.25},
    ),
    "minimax_m2": (
        "minimax_m2",
        _DECODER
        | {"head_dim": 32, "rotary_dim": 16, "intermediate_size": 32}
        | {"num_local_experts": 4, "num_experts_per_tok": 3},
    ),
    "gemma4": (
        "gemma4_text",
        _GEMMA_4
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
        | {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 3}
        | {"moe_intermediate_size": 32, "hidden_size_per_layer_input": 0},
    ),
    "gemma4_e": (
        "gemma4_text",
        _GEMMA_4
        | {"num_hidden_layers": 4, "layer_types": 2 * _GEMMA_4["layer_types"]}
        | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}
        | {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": 448},
    ),
    "muse_glimmer": (
        "muse_glimmer_text",
        _DECODER
        | {"head_dim": 32, "sliding_window": 24, "post_norm_eps": 1e-2, "qk_scale_factor": 1.3}
        | {"output_multiplier": 0.8, "final_logit_softcapping": 6.0},
    ),
    "gpt_oss": (
        "gpt_oss",
        _DECODER
        | {"head_dim": 32, "sliding_window": 24, "intermediate_size": 32}
        | {"num_local_experts": 6, "num_experts_per_tok": 3}
        | {
            "rope_parameters": {"rope_type": "yarn", "rope_theta": 1e4, "truncate": False}
            | {"factor": 8.0, "original_max_position_embeddings": 64}
        },
    ),
    "deepseek_v3": (
        "deepseek_v3",
        _DECODER
        | {"num_key_value_heads": 4, "q_lora_rank": 48, "kv_lora_rank": 40, "v_head_dim": 32}
        | {"qk_nope_head_dim": 24, "qk_rope_head_dim": 16, "num_mtp_layers": 0}
        | {"n_routed_experts": 8, "num_experts_per_tok": 3, "n_group": 4, "topk_group": 2}
        | {"moe_intermediate_size": 32, "first_k_dense_replace": 1, "routed_scaling_factor": 1.25}
        | {
            "rope_parameters": {"rope_type": "yarn", "rope_theta": 1e4, "factor": 8.0}
            | {"original_max_position_embeddings": 64, "mscale": 0.7, "mscale_all_dim": 0.4}
        },
    ),
}
FAMILIES = tuple(_CONFIGS)
WITHOUT_MTP = (
    "gpt2",
    "gpt_oss",
    "gemma4",
    "gemma4_e",
    "muse_glimmer",
)  # No such checkpoint format exists.
HYBRIDS = ("qwen3_5", "qwen3_5_moe", "qwen3_next", "nemotron_h", "lfm2")  # With recurrent layers.

# For `shared_quantized`. Their packers are in tests/checkpoints/packers.py.
FORMATS = (
    "gptq-int4",
    "gptq-int4-act-order",
    "gptq-v2-int8",
    "marlin",
    "awq",
    "compressed-int4",
    "compressed-int8",
    "compressed-fp8",
    "fp8-block",
    "mxfp4",
    "nvfp4",
)
# Every family and every format, at least once.
_FORMAT_ORDER = (*FORMATS, *FORMATS[5::2], *FORMATS[::2])
FAMILIES_IN_FORMATS = list(zip(FAMILIES, itertools.cycle(_FORMAT_ORDER)))


@functools.cache
def tokenizer():
    """A byte-level BPE tokenizer that adds no BOS, with a ChatML template."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
    from transformers import PreTrainedTokenizerFast

    bpe = Tokenizer(models.BPE())
    bpe.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    bpe.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB_SIZE - len(MARKUP_TOKENS),
        special_tokens=list(SPECIAL_TOKENS),
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    bpe.train_from_iterator(CORPUS.splitlines(), trainer)
    bpe.add_tokens(list(MARKUP_TOKENS))
    assert bpe.get_vocab_size() == VOCAB_SIZE
    return PreTrainedTokenizerFast(tokenizer_object=bpe, eos_token=EOS, chat_template=CHAT_TEMPLATE)


def settings(family, **overrides):
    """The keywords of a family's config."""
    common = {"vocab_size": VOCAB_SIZE, "max_position_embeddings": 512}
    common |= {"bos_token_id": None, "pad_token_id": None, "eos_token_id": EOS_ID}
    # Through JSON, since transformers edits the nested dicts that it is given.
    return json.loads(json.dumps(common | _CONFIGS[family][1] | overrides))


def build(
    folder,
    family="llama",
    *,
    dtype="float32",
    seed=0,
    vocab_padding=0,
    context=512,
    max_shard_size="1GB",
    **overrides,
):
    """Save a random model and the tokenizer. `overrides` go into the model's config."""
    import torch
    from transformers import AutoConfig
    from transformers.utils import logging

    logging.disable_progress_bar()
    sizes = {"vocab_size": VOCAB_SIZE + vocab_padding, "max_position_embeddings": context}
    config = AutoConfig.for_model(_CONFIGS[family][0], **settings(family, **sizes | overrides))
    if family == "muse_glimmer":
        config = AutoConfig.for_model(family, text_config=config, **_MUSE_TOWER)
    with torch.random.fork_rng():
        model = _auto_class(config).from_config(config)
    randomize(model, torch.Generator().manual_seed(seed))
    model.to(getattr(torch, dtype)).save_pretrained(folder, max_shard_size=max_shard_size)
    tokenizer().save_pretrained(folder)
    return Path(folder)


def in_transformers(folder, **options):
    """A checkpoint as transformers' model."""
    from transformers import AutoConfig

    return _auto_class(AutoConfig.from_pretrained(folder)).from_pretrained(folder, **options)


def _auto_class(config):
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

    with_tower = hasattr(config, "vision_config")
    return AutoModelForImageTextToText if with_tower else AutoModelForCausalLM


def randomize(model, generator):
    """Let every weight matter, and make the logits sharp enough that greedy text is varied."""
    import torch

    gpt2 = model.config.model_type == "gpt2"
    tied = model.config.get_text_config().tie_word_embeddings
    adds_one = model.config.model_type.startswith(("gemma3", "qwen3_5", "qwen3_next"))  # Its norms.
    buffers = [each for each in model.named_buffers() if each[0].endswith(("_bias", "_scalar"))]
    for name, parameter in [*model.named_parameters(), *buffers]:
        noise = torch.randn(parameter.shape, generator=generator)
        if name.endswith("A_log"):
            value = 0.5 * noise - 4.5  # Decays near 0.99, so that a wrong state shows for long.
        elif name.endswith("bias"):
            value = 0.1 * noise
        elif name.endswith("q_norm.weight") and model.config.model_type.startswith("gemma4"):
            value = (1 + 0.2 * noise) / len(noise) ** 0.5  # Its attention has no other scale.
        elif parameter.ndim == 1:
            centered = adds_one or (model.config.model_type == "muse_glimmer" and "layers" in name)
            value = 0.2 * noise + (0 if centered and "linear_attn" not in name else 1)
            if tied and name.endswith(("model.norm.weight", "f.weight", "embedding_norm.weight")):
                # Mixed signs, or else a tied model would predict its own input for ever.
                value = 2 * noise.sign() + 0.2 * noise - int(adds_one)
        elif name.endswith("conv.conv.weight"):
            value = 0.25 * noise  # Its layer is cubic, and would magnify rounding errors.
        elif name.endswith(_OUTPUTS):
            value = 2.5 * noise / parameter.shape[-1] ** 0.5
        elif name.endswith((*_EMBEDDINGS, "wpe.weight")):
            value = noise * (0.15 if tied else 1.0)
        elif model.config.model_type == "gpt_oss" and parameter.ndim == 3:  # [count, in, out]
            value = noise / parameter.shape[1] ** 0.5
        else:
            value = noise / parameter.shape[0 if gpt2 else -1] ** 0.5
        parameter.data.copy_(value)


def build_draft(folder, target, *, noise=0.06, seed=1, vocab_padding=None, context=None):
    """Save a perturbed copy of a float `target`, which often but not always agrees with it."""
    import torch
    from safetensors.torch import load_file, save_file

    folder = Path(shutil.copytree(target, folder, dirs_exist_ok=True))
    config = json.loads((folder / "config.json").read_text())
    text = config.get("text_config", config)
    if vocab_padding is not None:
        text["vocab_size"] = VOCAB_SIZE + vocab_padding
    if context is not None:
        text["n_positions" if "n_positions" in config else "max_position_embeddings"] = context
    (folder / "config.json").write_text(json.dumps(config))

    generator = torch.Generator().manual_seed(seed)
    for file in sorted(folder.glob("*.safetensors")):
        tensors = {}
        for name, tensor in sorted(load_file(file).items()):
            if name.endswith((*_EMBEDDINGS, *_OUTPUTS)):
                tensor = tensor[torch.arange(text["vocab_size"]) % len(tensor)]
            elif name.endswith("wpe.weight"):
                tensor = tensor[torch.arange(config["n_positions"]) % len(tensor)]
            spread = tensor.float().std() if tensor.numel() > 1 else 1.0
            change = noise * spread * torch.randn(tensor.shape, generator=generator)
            tensors[name] = (tensor + change).to(tensor.dtype)
        file.unlink()  # The old tensors may still map it.
        save_file(tensors, file, metadata={"format": "pt"})
    return folder


def scratch_folder():
    folder = tempfile.mkdtemp(prefix="surefoot-tiny-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


@functools.cache
def shared(family="llama", **options):
    """`build`, once per process. Do not change the files."""
    return build(scratch_folder() / f"tiny-{family}", family, **options)


@functools.cache
def shared_draft(target, **options):
    """`build_draft`, once per process. Do not change the files."""
    return build_draft(scratch_folder() / "tiny-draft", target, **options)


def shared_wide(family="llama", **options):
    """A float model that is wide enough for every format: the source of `shared_quantized`."""
    sizes = {"hidden_size": 128}
    if family != "gpt2":
        sizes |= {"intermediate_size": 256, "moe_intermediate_size": 64}
    if family.startswith("gemma4"):
        sizes |= {"head_dim": 32, "global_head_dim": 64}
    if family == "gemma4_e":
        sizes |= {"hidden_size_per_layer_input": 128}
    if family == "deepseek_v3":
        sizes |= {"q_lora_rank": 128, "kv_lora_rank": 128}
        sizes |= {"qk_rope_head_dim": 64, "qk_nope_head_dim": 32}
    if family == "phi3":
        sizes |= {"num_attention_heads": 8}  # Its rope factors fix the size of a head.
    return shared(family, **sizes | options)


@functools.cache
def shared_quantized(format, family="llama", **options):
    """A checkpoint in one of `FORMATS`. For a draft, take `shared_draft(shared_wide(...))`."""
    from tests.checkpoints import packers

    folder = scratch_folder() / f"tiny-{format}"
    source = shared_wide(family, **options)
    return packers.quantize_checkpoint(source, folder, *packers.FORMATS[format])
