"""How DSpark and DFlash2 let a row of a block depend on the token that was guessed before it."""

from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

from surefoot.core.errors import CheckpointError
from surefoot.models.heads.base import UNCOVERED
from surefoot.models.loader import Loader

# From the numbers of some rows, and a token for each, to those rows' logits after those tokens.
Follow = Callable[[Tensor, Tensor], Tensor]


class Transitions(Protocol):
    def bind(self, states: Tensor, logits: Tensor) -> Follow:
        """For rows with these final states and logits. Only this call may read `logits`."""


class MarkovBias:
    """DSpark adds a low-rank table of biases for pairs of tokens."""

    def __init__(self, load: Loader, name: str, shape: tuple[int, int], rank: int) -> None:
        """`shape` is the number of all tokens, and that of the head's logits."""
        self._ops = load.backend
        self._previous = load.codebook(f"{name}.markov_w1", shape[0], rank)
        self._next = load.linear({f"{name}.markov_w2": shape[1]}, rank)

    def bind(self, states: Tensor, logits: Tensor) -> Follow:
        own = logits.clone()

        def follow(rows: Tensor, previous: Tensor) -> Tensor:
            codes = self._previous[previous].float()
            return self._ops.logits(codes, range(len(codes)), self._next).add_(own[rows])

        return follow


class Selector:
    """DFlash2 keeps a row's `top_k` tokens, and scores each with the token before and the state."""

    def __init__(
        self, load: Loader, name: str, shape: tuple[int, int], hidden: int, rank: int, top_k: int
    ) -> None:
        if shape[0] != shape[1]:
            raise CheckpointError("A head with a selector_rank cannot have a draft_vocab_size.")
        self._ops, self._top_k = load.backend, min(top_k, shape[0])
        self._previous = load.codebook(f"{name}.predecessor_codebook", shape[0], rank)
        self._next = load.codebook(f"{name}.successor_codebook", shape[0], rank)
        self._gate = load.linear({f"{name}.hidden_projection": rank}, hidden)

    def bind(self, states: Tensor, logits: Tensor) -> Follow:
        (best, tokens), size = logits.topk(self._top_k), logits.shape[1]
        gates = self._ops.logits(states, range(len(states)), self._gate)
        codes = self._next[tokens].float() * gates[:, None]

        def follow(rows: Tensor, previous: Tensor) -> Tensor:
            scores = best[rows] + (codes[rows] * self._previous[previous][:, None]).sum(-1)
            full = torch.full((len(rows), size), UNCOVERED, device=scores.device)
            return full.scatter_(1, tokens[rows], scores)

        return follow
