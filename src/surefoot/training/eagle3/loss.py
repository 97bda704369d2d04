"""The distillation loss: match the target's distribution and final state, several tokens deep."""

import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity, cross_entropy, linear

from surefoot.training.data.packing import PackedRows
from surefoot.training.eagle3.network import Network, Unrolling

# The share of prompt rows to train on. They cost no generation, but are less like drafted text.
_PROMPT_SHARE = 0.6
_DEEPER_SHARES = (0.4, 0.2, 0.1)  # The share of the rows that is unrolled to depths 2, 3 and 4.
_TEMPERATURE = 0.6  # Sharpens the target's distribution, whose likeliest tokens matter most.
_STATE_WEIGHT = 2.0
_COMMON_TOKENS = 1536
_RARE_TOKENS = 768


def draft_loss(network: Network, rows: PackedRows) -> Tensor:
    drawn = torch.rand(len(rows.tokens), device=rows.tokens.device) < _PROMPT_SHARE
    origins = (network.informative(rows) & (rows.answered | drawn)).nonzero()[:, 0]
    candidates, columns = _candidates(network, rows.tokens)
    readout = network.readout[candidates]
    finals = rows.finals @ network.final_whitener
    wanted = (network.target_logits(rows.finals, candidates) / _TEMPERATURE).softmax(-1)

    unrolling = Unrolling(network, rows, origins)
    total, acceptance = finals.new_zeros(()), finals.new_ones(len(origins))
    for share in (*_DEEPER_SHARES, 0):
        guesses = unrolling.advance()
        reached = unrolling.reached
        logits = linear(guesses, readout)
        total = total + cross_entropy(logits, wanted[reached], reduction="sum")
        total = total - _STATE_WEIGHT * cosine_similarity(guesses, finals[reached]).sum()

        # A deeper token matters only if those before it are accepted, so unroll the likeliest rows.
        true = columns.roll(-1)[reached, None]
        acceptance = acceptance * logits.detach().softmax(-1).gather(1, true)[:, 0].sqrt()
        acceptance = acceptance * (rows.following[reached] > 0)
        count = min(int(share * len(origins)), int(acceptance.count_nonzero()))
        if not count:
            break
        chosen = torch.multinomial(acceptance, count).sort()[0]
        unrolling.keep(chosen)
        acceptance = acceptance[chosen].sqrt()
    return total / len(origins)


def _candidates(network: Network, tokens: Tensor) -> tuple[Tensor, Tensor]:
    """A sample of the vocabulary for this batch's softmax, and each of `tokens`' index in it.

    The target's softmax uses the same sample, so the optimum is that of the full softmax.
    """
    ranked = network.frequencies.argsort(descending=True)[: len(network.vocabulary)]
    common, rare = ranked[:_COMMON_TOKENS], ranked[_COMMON_TOKENS:]
    if len(rare) > _RARE_TOKENS:
        rare = rare[torch.multinomial(network.frequencies[rare].sqrt(), _RARE_TOKENS)]
    candidates, columns = torch.cat([tokens, common, rare]).unique(return_inverse=True)
    return candidates, columns[: len(tokens)]
