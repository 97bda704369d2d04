"""Pools a pass's final states, and applies the layers that follow. Every rank has all of them."""

from collections.abc import Sequence
from contextlib import closing

import numpy as np
import torch
from torch import Tensor

from surefoot.backends.ops import Matrix
from surefoot.checkpoints import Checkpoint
from surefoot.checkpoints.tensors import Tensors
from surefoot.core.errors import CheckpointError
from surefoot.core.pooling import Dense, Pool, Pooler
from surefoot.models.loader import Loader

# States are rounded to multiples of this before they are added. Their sums in float64 are then
# exact up to 2**29, so they depend neither on the order nor on where a prompt was cut into chunks.
_STEP = 2.0**-24
# What a checkpoint may hold for another task.
_HEADS = ("score", "classifier", "pooler", "bert.pooler", "roberta.pooler", "mpnet.pooler")
_TABLES = ("lm_head", "language_model.lm_head", "embed_out")
_TIED_TABLES = ("embed_tokens.weight", "wte.weight")


class PoolingHead:
    def __init__(self, pooler: Pooler, checkpoint: Checkpoint, load: Loader, vocab: int) -> None:
        self.pooler = pooler
        self._ops = load.backend
        self._layers: list[tuple[Matrix, str | None]] = []
        inputs = pooler.hidden_size
        for dense in pooler.dense:
            self._layers.append((_load_dense(dense, inputs, checkpoint, load), dense.activation))
            inputs = dense.outputs
        if pooler.label_tokens:
            self._layers.append((_load_label_rows(pooler, load, vocab), None))
        own = tuple(dense.module for dense in pooler.dense)
        load.ignore(*(name for name in _HEADS if not any(each.startswith(name) for each in own)))

    def __call__(self, states: Tensor, asks: Sequence[Pool]) -> list[bytes]:
        """`states` holds the rows of each of `asks`, one after another."""
        parts = states.split([len(ask.rows) for ask in asks])
        pooled = [_pooled(part, ask) for part, ask in zip(parts, asks, strict=True)]
        # A sum or a maximum goes through the layers only once it is complete.
        ready = [i for i, ask in enumerate(asks) if ask.is_last or ask.pooling.method == "all"]
        if ready:
            results = self._apply_layers(torch.cat([pooled[i].float() for i in ready])).cpu()
            for i, result in zip(
                ready, results.split([len(pooled[i]) for i in ready]), strict=True
            ):
                pooled[i] = result
        return [
            ask.earlier * (ask.pooling.method == "all") + result.cpu().numpy().tobytes()
            for result, ask in zip(pooled, asks, strict=True)
        ]

    def _apply_layers(self, x: Tensor) -> Tensor:
        for matrix, activation in self._layers:
            cap = 1.0 if activation == "tanh" else None  # A soft cap of 1 is a tanh.
            x = self._ops.logits(x, range(len(x)), matrix, cap)
            x = x.relu() if activation == "relu" else x.clone()
        return x


def _pooled(states: Tensor, ask: Pool) -> Tensor:
    method, count = ask.pooling.method, ask.pooling.end - ask.pooling.first
    if method in ("cls", "last", "all"):
        return states
    values = states.double() if method == "max" else (states / _STEP).round_().double()
    if ask.earlier:
        earlier = torch.tensor(np.frombuffer(ask.earlier), device=states.device)
        values = torch.cat([earlier[None], values])
    if method == "max":
        return values.amax(0, keepdim=True) + 0.0  # The sign of a zero depends on the order.
    total = values.sum(0, keepdim=True)
    return total * (_STEP / (count if method == "mean" else count**0.5)) if ask.is_last else total


def _load_dense(dense: Dense, inputs: int, checkpoint: Checkpoint, load: Loader) -> Matrix:
    if dense.folder is None or not load.names():  # Random weights have no files.
        parts = {dense.module: dense.outputs}
        return load.linear(parts, inputs, bias=dense.bias, quantize=False, adaptable=False)
    names = [f"{dense.folder}/{name}" for name in ("model.safetensors", "pytorch_model.bin")]
    if (path := checkpoint.files.first(*names)) is None:
        raise CheckpointError(f"{checkpoint.name} lacks {names[0]}, which its modules.json needs.")
    with closing(Tensors([path])) as tensors:
        weight = tensors.read(f"{dense.module}.weight", [dense.outputs, inputs])
        bias = tensors.read(f"{dense.module}.bias", [dense.outputs]) if dense.bias else None
        return load.backend.matrix(weight, bias)


def _load_label_rows(pooler: Pooler, load: Loader, vocab: int) -> Matrix:
    """The output layer's rows for the labels' tokens."""
    tokens = torch.tensor(pooler.label_tokens)
    if tokens.max() >= vocab:
        raise CheckpointError(f"The label token {int(tokens.max())} is not in the vocabulary.")
    tied = [name.removesuffix(".weight") for name in load.names() if name.endswith(_TIED_TABLES)]
    table = next(filter(load.has, (*_TABLES, *tied)), _TABLES[0])
    parts, inputs = {table: vocab}, pooler.hidden_size
    return load.linear(parts, inputs, rows=tokens, quantize=False, adaptable=False)
