"""Runs a checkpoint through our model and through transformers, and edits checkpoints."""

import json
import shutil

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from surefoot.backends import open_backend
from surefoot.backends.dequantize import dequantize
from surefoot.checkpoints import open_checkpoint
from surefoot.core.batch import PAGE_SIZE, Span
from surefoot.core.config import EngineConfig
from surefoot.models import context_length, load_model
from tests import tiny

DEVICES = ("reference", "cpu")

# Longer than the tiny models' windows, their original contexts, and two pages.
TOKENS = torch.randint(tiny.VOCAB_SIZE, (80,), generator=torch.Generator().manual_seed(0)).tolist()


def load(name, device="reference", precision="float32", max_model_len=None, **options):
    checkpoint = open_checkpoint(str(name))
    backend = open_backend(EngineConfig(model=str(name), device=device), precision)
    max_model_len = max_model_len or context_length(checkpoint)
    return backend, load_model(checkpoint, backend, max_model_len=max_model_len, **options)


def logprobs(name, device="reference", tokens=TOKENS, **options):
    """After each token. The second half of them reads the first half from the KV cache."""
    backend, model = load(name, device, **options)
    pages = list(reversed(range(len(tokens) // PAGE_SIZE + 1)))
    caches = [
        backend.kv_cache(len(pages), model.kv_heads, model.head_dim) for _ in range(model.layers)
    ]
    run = model.compile(caches, len(tokens), eager=False)
    half, results = len(tokens) // 2, []
    for start, chunk in ((0, tokens[:half]), (half, tokens[half:])):
        states = run([Span(pages, start, chunk)])
        results.append(backend.logits(states, range(len(chunk)), model.head).log_softmax(-1))
    return torch.cat(results)


def transformers_logprobs(name, tokens=TOKENS, dtype=torch.float32):
    model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0].float().log_softmax(-1)


def distance(ours, theirs):
    return float((ours - theirs).abs().max())


def divergence(ours, theirs):
    """The mean KL divergence."""
    return float((theirs.exp() * (theirs - ours)).sum(-1).mean())


def dense(weight, inputs):
    """The float matrix that a `Quantized` stands for, once it is seen to keep the contract."""
    outputs, columns = weight.shape
    assert weight.group_size % 32 == 0 or weight.group_size == columns
    assert weight.values.dtype == torch.uint8 and weight.values.is_contiguous()
    assert weight.kind != "int4" or weight.values.max() < 16
    assert weight.scales.shape == (outputs, -(-columns // weight.group_size))
    assert weight.zeros is None or weight.zeros.shape == weight.scales.shape
    assert weight.order is None or weight.order.dtype == torch.int32
    order = torch.arange(inputs) if weight.order is None else weight.order
    return torch.zeros(outputs, inputs).index_add_(1, order, dequantize(weight))


def copy(source, folder, *, drop=(), **config):
    """Copy a checkpoint, with some keys of its config dropped and others set."""
    folder = shutil.copytree(source, folder, dirs_exist_ok=True)
    edit_json(folder / "config.json", drop=drop, **config)
    return folder


def edit_json(path, *, drop=(), **changes):
    kept = {key: value for key, value in json.loads(path.read_text()).items() if key not in drop}
    path.write_text(json.dumps(kept | changes))


def edit_tensors(folder, edit):
    """`edit` takes the dict of all tensors and returns the one to be stored."""
    path = folder / "model.safetensors"
    tensors = edit(load_file(path, backend="pread"))
    tensors = {name: tensor.contiguous().clone() for name, tensor in tensors.items()}
    save_file(tensors, path, metadata={"format": "pt"})
    return folder
