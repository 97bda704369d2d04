"""The models that are timed: published shapes, with random weights."""

import json
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from surefoot.backends.weights import Quantized
from surefoot.checkpoints.weights import RandomWeights

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"  # The second is for the interpreter.

LLAMA_3_1_8B = {
    "model_type": "llama",
    "num_hidden_layers": 32,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 128256,
    "max_position_embeddings": 32768,
}
QWEN3_30B_A3B = LLAMA_3_1_8B | {
    "model_type": "qwen3_moe",
    "num_hidden_layers": 48,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_key_value_heads": 4,
    "vocab_size": 151936,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
}
QWEN3_8_27B_QUARTER = LLAMA_3_1_8B | {  # 16 of its 64 layers, so that 256 states fit beside it.
    "model_type": "qwen3_5_text",
    "num_hidden_layers": 16,
    "hidden_size": 5120,
    "intermediate_size": 17408,
    "num_attention_heads": 24,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "vocab_size": 248320,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 48,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
TINY = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "vocab_size": 272,
    "num_experts": 2,
    "num_experts_per_tok": 1,
    "moe_intermediate_size": 32,
    "num_hidden_layers": 1,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 1,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
}


def shape_of(args, shape=LLAMA_3_1_8B):
    if args.tiny:
        shape = {key: TINY.get(key, value) for key, value in shape.items()}
    return shape | {"num_hidden_layers": args.layers or shape["num_hidden_layers"]}


def hybrid_shape(args):
    """Every fourth layer attends. With fewer layers than that, there is one of each kind."""
    shape = shape_of(args, QWEN3_8_27B_QUARTER)
    few = {"num_hidden_layers": 2, "full_attention_interval": 2}
    return shape | few if shape["num_hidden_layers"] < 4 else shape


def layer_matrices(shape):
    """The outputs and inputs of each matrix in a layer of Llama."""
    hidden, inner = shape["hidden_size"], shape["intermediate_size"]
    queries, keys = (
        shape["head_dim"] * shape[f"num_{n}_heads"] for n in ("attention", "key_value")
    )
    return {
        "self_attn.q_proj": (queries, hidden),
        "self_attn.k_proj": (keys, hidden),
        "self_attn.v_proj": (keys, hidden),
        "self_attn.o_proj": (hidden, queries),
        "mlp.gate_proj": (inner, hidden),
        "mlp.up_proj": (inner, hidden),
        "mlp.down_proj": (hidden, inner),
    }


def bytes_per_token(shape, context):
    """What one stream must read in 16 bits: the weights that it uses, and its KV."""
    hidden, router = shape["hidden_size"], shape.get("num_experts", 0)
    if router:
        inner = shape["num_experts_per_tok"] * shape["moe_intermediate_size"]
        shape = shape | {"intermediate_size": inner}
    layer = router * hidden + sum(
        rows * columns for rows, columns in layer_matrices(shape).values()
    )
    layer += 2 * context * shape["num_key_value_heads"] * shape["head_dim"]
    return 2 * (shape["num_hidden_layers"] * layer + shape["vocab_size"] * hidden)


def random(*size, dtype=torch.bfloat16):
    """A vector is the weight of a norm."""
    return torch.randn(size, device=DEVICE, dtype=dtype).mul_(size[-1] ** -0.5).add_(len(size) == 1)


def draw_dummy_weights_on_the_gpu(kind):
    """The host would take minutes. With a `kind`, the layers' matrices are as checkpoints of that
    format have them: integers in groups of 128, and fp8 with a scale for each output."""

    def matrix(self, module, outputs, inputs, transposed=False, region=None):
        if kind is None or ".layers." not in module:
            return random(outputs, inputs)
        if kind == "fp8":
            values = (random(outputs, inputs) * inputs**0.5).to(torch.float8_e4m3fn)
            values, group, spread = values.view(torch.uint8), inputs, 1
        else:
            levels = 16 if kind == "int4" else 256
            values = torch.randint(1, levels, (outputs, inputs), device=DEVICE, dtype=torch.uint8)
            group, spread = 128, levels / 4
        scales = torch.full((outputs, -(-inputs // group)), inputs**-0.5 / spread, device=DEVICE)
        return Quantized(kind, values, scales, group)

    RandomWeights.tensor = lambda self, name, *size: random(*size)
    RandomWeights.matrix = matrix


def write_config(folder: Path, shape):
    """With a tokenizer in which every token but the 256 bytes is a word."""
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(shape))
    pieces = sorted(pre_tokenizers.ByteLevel.alphabet())
    pieces += [f"Ġw{index}" for index in range(len(pieces), shape["vocab_size"])]
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)


def write_weights(folder: Path, shape):
    """For a server to read. A file holds one layer, and all layers have the same values."""
    hidden, table = shape["hidden_size"], (shape["vocab_size"], shape["hidden_size"])
    sizes = layer_matrices(shape) | {
        f"{n}_layernorm": (hidden,) for n in ("input", "post_attention")
    }
    layer = {name: random(*size).cpu() for name, size in sizes.items()}
    ends = {"model.embed_tokens": table, "lm_head": table, "model.norm": (hidden,)}
    files = [{name: random(*size).cpu() for name, size in ends.items()}]
    for index in range(shape["num_hidden_layers"]):
        files.append({f"model.layers.{index}.{name}": value for name, value in layer.items()})
    places = {}
    for index, modules in enumerate(files):
        tensors = {f"{name}.weight": value for name, value in modules.items()}
        save_file(tensors, folder / f"{index}.safetensors", {"format": "pt"})
        places |= dict.fromkeys(tensors, f"{index}.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
