"""What a head needs to know of its target."""

from contextlib import closing
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from surefoot.backends.dequantize import dense
from surefoot.checkpoints import Checkpoint
from surefoot.checkpoints.weights import StoredWeights
from surefoot.core.errors import CheckpointError
from surefoot.models.families.gpt2 import Gpt2Config
from surefoot.models.registry import read_config

_ROOTS = (
    "model.",
    "language_model.model.",
    "model.language_model.",
    "transformer.",
    "backbone.",
    "gpt_neox.",
    "model.decoder.",
    "",
)
_NAMES = ("embed_tokens", "embeddings", "embed_in", "wte")
_EMBEDDINGS = [root + name for root in _ROOTS for name in _NAMES]
_OUTPUTS = ["lm_head", "language_model.lm_head", "embed_out"]


@dataclass(frozen=True)
class Target:
    name: str
    architectures: list[str]
    context: int
    taps: tuple[int, ...]
    embedding: Tensor  # float32 [vocabulary, hidden].
    output: Tensor  # The LM head, of the same shape. If they are tied, it is the same tensor.
    logit_scale: float = 1.0
    logit_cap: float | None = None  # A soft cap, after the scale.


def choose_taps(checkpoint: Checkpoint) -> tuple[int, ...]:
    """The layers whose inputs the head reads.

    Layer 0's input, the embedding, identifies even a rare token, so the head can learn to copy it.
    The others lie later than in published heads, since late states take less data to learn from.
    """
    layers = _sizes(checkpoint)[0]
    last = layers - 1 if layers > 2 else layers
    return 0, last * 5 // 7, last


def read_target(checkpoint: Checkpoint) -> Target:
    _, vocabulary, hidden = _sizes(checkpoint)
    with closing(StoredWeights(checkpoint)) as weights:
        tables = [
            dense(weights.matrix(name, vocabulary, hidden), hidden).to(torch.float32, copy=True)
            for name in (*_EMBEDDINGS, *_OUTPUTS)
            if weights.has(name)
        ]
    if not tables:
        raise CheckpointError(f"{checkpoint.name} has no embedding under a name that we know.")
    config = read_config(checkpoint)
    scale, cap = config.logit_scale_and_cap()
    return Target(
        name=checkpoint.name,
        architectures=checkpoint.config.get("architectures") or [],
        context=config.context_length(),
        taps=choose_taps(checkpoint),
        embedding=tables[0],
        output=tables[-1],  # A tied model stores one of the two.
        logit_scale=scale,
        logit_cap=cap,
    )


def _sizes(checkpoint: Checkpoint) -> tuple[int, int, int]:
    config: Any = read_config(checkpoint)
    if isinstance(config, Gpt2Config):
        return config.n_layer, config.vocab_size, config.n_embd
    return config.num_hidden_layers, config.vocab_size, config.hidden_size
