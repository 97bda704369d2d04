"""Tiny random checkpoints that take images, saved by transformers, and pictures for them.

    folder = tiny_vision.shared("qwen3_vl")
    messages = [tiny_vision.asking("What is this?", tiny_vision.picture(0))]

Importing this module is cheap.
"""

import base64
import copy
import functools
import io
import json
from pathlib import Path

from tests import tiny

TOKENS = ("<image>", "<boi>", "<eoi>", "<fake_token_around_image>", "<global-img>", "<video>")
TOKENS += tuple(f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2))
IMAGE, BOI, EOI, *_ = range(tiny.VOCAB_SIZE, tiny.VOCAB_SIZE + len(TOKENS))
VOCAB_SIZE = tiny.VOCAB_SIZE + 16

# As the real ones do, it writes each part in turn, but shows no image in a tool's result.
_TEMPLATE = """\
{%- for message in messages %}
    {{- '<|im_start|>' + message.role + '\\n' }}
    {%- if message.content is string %}{{ message.content }}{% else %}
        {%- for part in message.content %}
            {%- if part.type == 'text' %}{{ part.text | trim }}
            {%- elif message.role != 'tool' %}{{ 'PLACEHOLDER' }}{% endif %}
        {%- endfor %}
    {%- endif %}
    {%- for call in message.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}
    {{- '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"""

_SIZES = {"hidden_size": 48, "intermediate_size": 72, "patch_size": 4}
_SIGLIP = _SIZES | {"num_hidden_layers": 2, "num_attention_heads": 2}
_QWEN = _SIZES | {"depth": 3, "num_heads": 2, "out_hidden_size": 64, "num_position_embeddings": 25}
_GEMMA_4 = _SIGLIP | {"num_key_value_heads": 2, "head_dim": 24, "position_embedding_size": 256}
_MROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [6, 5, 5]}
_DEEP = {"num_hidden_layers": 3, "rope_parameters": _MROPE}

_QWEN_IDS = {"image_token_id": IMAGE, "vision_start_token_id": BOI, "vision_end_token_id": EOI}
_GEMMA_IDS = {"image_token_id": IMAGE, "boi_token_id": BOI, "eoi_token_id": EOI}
_QWEN_VL = _QWEN_IDS | {"vision_config": _QWEN | {"deepstack_visual_indexes": [0, 1]}}
_SMOL = {"vision_config": _SIGLIP | {"image_size": 16}, "image_token_id": IMAGE}
_SEES_AHEAD = {"use_bidirectional_attention": "vision", "pad_token_id": 0}

# For each twin: its model_type, the family of its language model in `tiny`, changes to that, and
# the rest of its config.
_CONFIGS = {
    "smolvlm": ("idefics3", "llama", {}, _SMOL),
    "qwen3_vl": ("qwen3_vl", "qwen3", _DEEP, _QWEN_VL),
    "qwen3_vl_moe": ("qwen3_vl_moe", "qwen3_moe", _DEEP, _QWEN_VL),
    "qwen3_5": ("qwen3_5", "qwen3_5", {}, _QWEN_IDS | {"vision_config": _QWEN}),
    "qwen3_5_moe": ("qwen3_5_moe", "qwen3_5_moe", {}, _QWEN_IDS | {"vision_config": _QWEN}),
    "gemma3": (
        *("gemma3", "gemma3", {}),
        {"vision_config": _SIGLIP | {"image_size": 32, "vision_use_head": False}}
        | {"mm_tokens_per_image": 16, "image_token_index": IMAGE}
        | {"boi_token_index": BOI, "eoi_token_index": EOI},
    ),
    "gemma4": (
        *("gemma4", "gemma4", _SEES_AHEAD),
        _GEMMA_IDS | {"vision_config": _GEMMA_4 | {"standardize": True}},
    ),
    "gemma4_e": (
        *("gemma4", "gemma4_e", {"pad_token_id": 0}),
        _GEMMA_IDS | {"vision_config": _GEMMA_4 | {"use_clipped_linears": True}},
    ),
    "gemma4_unified": (
        *("gemma4_unified", "gemma4", _SEES_AHEAD),
        _GEMMA_IDS
        | {"vision_config": {"patch_size": 4, "mm_embed_dim": 64, "output_proj_dims": 64}},
    ),
}
FAMILIES = tuple(_CONFIGS)

# By the start of a twin's name: its image processor, that one's settings, and its placeholder.
_PROCESSORS = {
    "smolvlm": (
        "Idefics3",
        {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}},
        "<image>",
    ),
    "qwen": (
        "Qwen2VL",
        {"size": {"shortest_edge": 256, "longest_edge": 2600}, "patch_size": 4},
        "<boi><image><eoi>",
    ),
    "gemma3": ("Gemma3", {"size": {"height": 32, "width": 32}}, "<boi>"),
    "gemma4": ("Gemma4", {"patch_size": 4, "max_soft_tokens": 70}, "<image>"),
}


def _processing(family):
    return next(entry for start, entry in _PROCESSORS.items() if family.startswith(start))


def placeholder(family):
    return _processing(family)[2]


def tokenizer(family):
    tokenizer = copy.deepcopy(tiny.tokenizer())
    tokenizer.add_tokens(list(TOKENS), special_tokens=True)
    tokenizer.chat_template = _TEMPLATE.replace("PLACEHOLDER", placeholder(family))
    return tokenizer


def image_processor(family, **settings):
    import transformers

    name, stored, _ = _processing(family)
    return getattr(transformers, f"{name}ImageProcessorPil")(**stored | settings)


@functools.cache
def shared(family):
    """Built once per process. Do not change the files."""
    import torch
    from transformers import AutoConfig, AutoModelForImageTextToText
    from transformers.utils import logging

    logging.disable_progress_bar()
    model_type, text_family, changes, outer = _CONFIGS[family]
    text = tiny.settings(text_family, vocab_size=VOCAB_SIZE, **changes)
    text["model_type"] = "llama" if family == "smolvlm" else f"{model_type}_text"
    outer = outer | {"text_config": text, "tie_word_embeddings": text["tie_word_embeddings"]}
    config = AutoConfig.for_model(model_type, **json.loads(json.dumps(outer)))
    with torch.random.fork_rng():
        model = AutoModelForImageTextToText.from_config(config)
    generator = torch.Generator().manual_seed(0)
    tiny.randomize(model, generator)
    for name, tensor in model.state_dict().items():
        noise = torch.randn(tensor.shape, generator=generator)
        if name.endswith(("_min", "_max")):  # Tight enough to clip many values.
            tensor.copy_((1.5 + 0.2 * noise) * (1 if name.endswith("max") else -1))
        elif name.endswith("std_scale") or ("vision" in name and "norm.w" in name):
            tensor.copy_((1 + 0.2 * noise) / (4 if "q_norm" in name else 1))
        elif tensor.ndim > 3 and "patch" in name:
            tensor.copy_(noise / tensor[0].numel() ** 0.5)
    folder = tiny.scratch_folder() / f"tiny-{family}"
    for part in (model, tokenizer(family), image_processor(family)):
        part.save_pretrained(folder)
    return Path(folder)


def picture(seed, width=60, height=40):
    """Smooth patches of colour, so that it survives resizing."""
    import numpy as np
    from PIL import Image

    colours = np.random.default_rng(seed).integers(0, 256, (5, 7, 3), np.uint8)
    return Image.fromarray(colours).resize((width, height), Image.Resampling.BICUBIC)


def file_of(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def data_url(data):
    data = data if isinstance(data, bytes) else file_of(data)
    return "data:image/png;base64," + base64.b64encode(data).decode()


def asking(*parts, role="user"):
    """A message from texts and Pillow images."""
    content = [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else {"type": "image", "image": part}
        for part in parts
    ]
    return {"role": role, "content": content}
