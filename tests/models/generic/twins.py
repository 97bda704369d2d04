"""Tiny random checkpoints of any decoder that transformers has."""

import functools
import json

import torch
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from tests import tiny
from tests.models.helpers import TOKENS

# Each size, with the names that configs give it.
_SIZES = [
    (tiny.VOCAB_SIZE, "vocab_size vocab_size_per_layer_input"),
    (512, "max_position_embeddings n_positions max_seq_len"),
    (64, "hidden_size n_embd d_model word_embed_proj_dim embedding_size emb_dim dim"),
    (96, "intermediate_size ffn_dim decoder_ffn_dim ffn_hidden_size n_inner dff d_inner"),
    (96, "intermediate_size_mlp dense_intermediate_size mlp_intermediate_size"),
    (32, "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size"),
    (32, "moe_shared_expert_intermediate_size expert_ffn_hidden_size q_lora_rank kv_lora_rank"),
    (24, "sliding_window sliding_window_size"),
    (16, "head_dim kv_channels qk_nope_head_dim v_head_dim hidden_size_per_layer_input"),
    (16, "qk_rope_head_dim global_head_dim swa_head_dim"),
    (8, "rotary_dim"),
    (6, "num_experts num_local_experts n_routed_experts moe_num_experts"),
    (4, "num_hidden_layers n_layer n_layers num_layers decoder_layers"),
    (4, "num_attention_heads n_head n_heads num_heads decoder_attention_heads"),
    (2, "num_key_value_heads num_experts_per_tok moe_k moe_topk"),
    (1, "n_group topk_group first_k_dense_replace n_shared_experts depth"),
    (0, "num_kv_shared_layers"),
    (1.0, "initializer_range"),  # Some models divide their weights by it.
    (0, "bos_token_id pad_token_id"),
    (tiny.EOS_ID, "eos_token_id"),
]
SIZES = {name: size for size, names in _SIZES for name in names.split()}


def _shrunk(kind):
    fields = kind.__dataclass_fields__
    sizes = {name: size for name, size in SIZES.items() if name in fields}
    if "kv_lora_rank" in sizes:  # Latent attention has keys for every head.
        sizes["num_key_value_heads"] = sizes["num_attention_heads"]
    nested = {name: each for name, each in kind.sub_configs.items() if name in fields}
    if nested:
        defaults = kind()
        for name in nested:
            if (default := getattr(defaults, name)) is not None:
                sizes[name] = {"model_type": default.model_type, **_shrunk(type(default))}
    return sizes


def _auto(model_type):
    causal = model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    return AutoModelForCausalLM if causal else AutoModelForImageTextToText


def config(model_type, **overrides):
    kind = CONFIG_MAPPING[model_type]
    return kind(**_shrunk(kind) | overrides)


def build(folder, model_type, **overrides):
    settings = config(model_type, **overrides)
    with torch.device("meta"):
        size = _auto(model_type).from_config(settings).num_parameters()
    if size > 2e7:
        raise ValueError(f"it still has {size} parameters")
    with torch.random.fork_rng():
        model = _auto(model_type).from_config(settings)
    text = model.config.get_text_config()
    text.tie_word_embeddings = getattr(text, "tie_word_embeddings", False)
    tiny.randomize(model, torch.Generator().manual_seed(0))
    if model_type == "youtu":  # transformers zeroes the padding token's row, even a stored one.
        model.get_input_embeddings().weight.data[text.pad_token_id] = 0
    model.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


@functools.cache
def shared(model_type, **overrides):
    """`build`, once per process. Do not change the files."""
    return build(tiny.scratch_folder() / f"tiny-{model_type}", model_type, **overrides)


def expected_logprobs(folder, tokens=TOKENS):
    """With eager attention, since transformers' default drops soft caps."""
    model_type = json.loads((folder / "config.json").read_text())["model_type"]
    auto = _auto(model_type)
    model = auto.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    with torch.no_grad():
        return model(input_ids=torch.tensor([tokens]), use_cache=False).logits[0].log_softmax(-1)
