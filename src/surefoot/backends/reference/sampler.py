"""Sampling, scoring and ranking one row of logits, in float64."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from surefoot.core.draws import (
    NONE_ALLOWED,
    NOT_FINITE,
    Draw,
    Drawn,
    Ranking,
    Report,
    Sampling,
    Score,
)


def best_first(values: Tensor) -> Tensor:
    """Ids by falling value. Ties go to the lowest id."""
    return values.argsort(dim=-1, descending=True, stable=True)


def _top(values: Tensor, count: int) -> list[int]:
    best = best_first(values)[:count]
    return best[values[best] > -math.inf].tolist()


def draw_token(raw: Tensor, draw: Draw) -> Drawn:
    if not raw.isfinite().all():
        return Drawn(NOT_FINITE)
    logits = _apply_rules(raw, draw)
    if logits.max() == -math.inf:
        return Drawn(NONE_ALLOWED)
    if draw.sampling.temperature == 0:
        token = int(logits.argmax())
    else:
        logits = _truncate(logits / draw.sampling.temperature, draw.sampling)
        token = int((logits - logits.max() + gumbel_noise(draw, len(logits))).argmax())
    if draw.report is None:
        return Drawn(token)
    reported = raw if draw.report.mode.startswith("raw") else logits
    return Drawn(token, score_token(reported, token, draw.report))


def rank_tokens(raw: Tensor, draw: Draw, count: int) -> Ranking:
    if not raw.isfinite().all():
        return Ranking([], [])
    logits = _apply_rules(raw, draw)
    if draw.sampling.temperature:
        logits = logits / draw.sampling.temperature + gumbel_noise(draw, len(logits))
    tokens = _top(logits, count)
    return Ranking(tokens, logits.softmax(0)[tokens].float().tolist())


def score_token(logits: Tensor, token: int, report: Report) -> Score:
    values = (logits.log_softmax(0) if report.mode.endswith("logprobs") else logits).float()
    top = _top(logits, report.top)
    return Score(
        token,
        logprob=float(values[token]),
        rank=1 + int((logits > logits[token]).sum()),
        top_tokens=top,
        top_logprobs=values[top].tolist(),
        asked_logprobs=values[list(report.token_ids)].tolist(),
    )


def _apply_rules(raw: Tensor, draw: Draw) -> Tensor:
    """Apply the bias and the penalties, and set barred tokens to minus infinity."""
    size, sampling = len(raw), draw.sampling

    def counts(tokens: Sequence[int]) -> Tensor:
        # A draft's vocabulary may be smaller than its target's, so ids may lie past its end.
        return torch.tensor(list(tokens), dtype=torch.int64).bincount(minlength=size)[:size]

    logits = raw.clone()
    for token, bias in sampling.logit_bias.items():
        if token < size:
            logits[token] += bias

    generated = counts(draw.history[draw.prompt_length :]).double()
    seen = counts(draw.history) if sampling.penalize_prompt else generated
    penalty = sampling.repetition_penalty
    logits = torch.where(seen > 0, (logits / penalty).where(logits > 0, logits * penalty), logits)
    logits -= sampling.frequency_penalty * generated
    logits -= sampling.presence_penalty * generated.sign()

    barred = (torch.arange(size) >= draw.vocab_size) | (counts(draw.banned) > 0)
    if draw.allowed is not None:
        mask = np.frombuffer(draw.allowed.ljust(size // 8 + 1, b"\0"), np.uint8)
        barred |= torch.from_numpy(np.unpackbits(mask, count=size, bitorder="little") == 0)
    return logits.masked_fill(barred, -math.inf)


def _truncate(logits: Tensor, sampling: Sampling) -> Tensor:
    """Apply min_p, top_k and top_p, in that order."""
    order = best_first(logits)
    mass = (logits[order] - logits.max()).exp()
    kept = mass >= sampling.min_p
    if sampling.top_k:
        kept[sampling.top_k :] = False
    if sampling.top_p < 1:
        reached = (mass * kept).cumsum(0)
        kept[1:] &= reached[:-1] < sampling.top_p * reached[-1]
    return logits.index_fill(0, order[~kept], -math.inf)


def gumbel_noise(draw: Draw, size: int) -> Tensor:
    """Gumbel noise for each token id. It is finite for every output of the generator."""
    key = _mix64(_mix64(draw.sampling.seed + 0x9E3779B97F4A7C15) + draw.position)
    low, high = np.uint32(key & 0xFFFFFFFF), np.uint32(key >> 32)
    bits = _mix32(_mix32(np.arange(size, dtype=np.uint32) ^ low) + high)
    uniform = np.minimum((bits + 0.5) * 2.0**-32, 1 - 2.0**-24)
    return torch.from_numpy(-np.log(-np.log1p(-uniform)))


def _mix64(z: int) -> int:
    """The finalizer of SplitMix64."""
    z %= 2**64
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
    return z ^ z >> 31


def _mix32(h: NDArray[Any]) -> NDArray[Any]:
    """The finalizer of MurmurHash3, on uint32."""
    h = (h ^ h >> 16) * np.uint32(0x85EBCA6B)
    h = (h ^ h >> 13) * np.uint32(0xC2B2AE35)
    return np.asarray(h ^ h >> 16)
