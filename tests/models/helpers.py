"""Runs a checkpoint through our model and through transformers, and edits checkpoints."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import pairwise

import torch
from safetensors.torch import load_file, save_file

from surefoot.backends import open_backend
from surefoot.backends.dequantize import dequantize
from surefoot.backends.ranks import RankSpec, Rendezvous, open_group
from surefoot.backends.weights import FP4_GROUP_SIZES
from surefoot.checkpoints import open_checkpoint
from surefoot.core.batch import PAGE_SIZE, ZERO_STATE, Span
from surefoot.core.config import EngineConfig
from surefoot.models import context_length, load_model
from surefoot.models.caches import Caches
from tests import tiny

DEVICES = ("reference", "cpu")

# Longer than the tiny models' windows, their original contexts, and two pages.
TOKENS = torch.randint(tiny.VOCAB_SIZE, (80,), generator=torch.Generator().manual_seed(0)).tolist()


def on_ranks(size, work, device="cpu", precision="float32", shared_memory=True):
    """Each rank's `work(backend, group)`. The ranks are threads of this process."""

    def rank(index):
        backend = open_backend(EngineConfig(model="", device=device, threads=1), precision)
        spec = RankSpec(index, size, rendezvous.address, shared_memory=shared_memory)
        with closing(open_group(spec, backend)) as group:
            return work(backend, group)

    with closing(Rendezvous()) as rendezvous, ThreadPoolExecutor(size) as threads:
        ranks = [threads.submit(rank, index) for index in range(size)]
    # A rank's own failure says more than the others' missing it.
    for done in sorted(ranks, key=lambda done: type(done.exception()) is RuntimeError):
        done.result()
    return [done.result() for done in ranks]


def load(name, device="reference", precision="float32", **options):
    backend = open_backend(EngineConfig(model=str(name), device=device), precision)
    return backend, load_on(backend, name, **options)


def load_on(backend, name, max_model_len=None, **options):
    checkpoint = open_checkpoint(str(name))
    max_model_len = max_model_len or context_length(checkpoint)
    return load_model(checkpoint, backend, max_model_len=max_model_len, **options)


def logprobs(name, device="reference", tokens=TOKENS, **options):
    return model_logprobs(load(name, device, **options)[1], tokens)


def model_logprobs(model, tokens=TOKENS, cuts=None, eager=False):
    """After each token. Each chunk, by default a half, reads those before it from the KV cache."""
    pages = list(reversed(range(len(tokens) // PAGE_SIZE + 1)))
    caches = Caches(model.ops, model.keeps, len(pages)).layers
    run, results = model.compile(caches, len(tokens), eager), []
    for start, end in pairwise([0, *(cuts or [len(tokens) // 2]), len(tokens)]):
        state, saves = 0 if start else ZERO_STATE, [(end - start, 0)]
        states = run([Span(pages, start, tokens[start:end], state=state, saves=saves)])
        results.append(model.logits(states, range(end - start)).log_softmax(-1))
    return torch.cat(results)


def transformers_logprobs(name, tokens=TOKENS, dtype=torch.float32):
    model = tiny.in_transformers(name, dtype=dtype)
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
    if weight.kind in FP4_GROUP_SIZES:
        assert weight.group_size == FP4_GROUP_SIZES[weight.kind] and weight.scales.itemsize == 1
    else:
        assert weight.group_size % 32 == 0 or weight.group_size == columns
    assert weight.values.dtype == torch.uint8 and weight.values.is_contiguous()
    assert weight.bits == 8 or weight.values.max() < 16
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
