"""What a head is trained to do: give the target's distribution, several tokens deep."""

import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity, cross_entropy, linear

from surefoot.training.data.packing import PackedRows
from surefoot.training.eagle3.network import Network, Unrolling

_PROMPT_SHARE = 0.6  # Of the prompts' rows. They come free, but are less like what is drafted.
_DEEPER_SHARES = (0.4, 0.2, 0.1)  # Of the first depth's rows, at each further depth.
_TEMPERATURE = 0.6  # The target's likeliest tokens matter most.
_STATE_WEIGHT = 2.0
_COMMON_TOKENS = 1536
_RARE_TOKENS = 768


def draft_loss(network: Network, rows: PackedRows) -> Tensor:
    drawn = torch.rand(len(rows.tokens), device=rows.tokens.device) < _PROMPT_SHARE
    origins = (network.informative(rows) & (rows.answered | drawn)).nonzero()[:, 0]
    candidates, columns = _candidates(network, rows.tokens)
    readout = network.readout[candidates]
    finals = rows.finals @ network.final_whitener
    wanted = (linear(finals, readout) / _TEMPERATURE).softmax(-1)

    unrolling = Unrolling(network, rows, origins)
    total, acceptance = finals.new_zeros(()), finals.new_ones(len(origins))
    for share in (*_DEEPER_SHARES, 0):
        guesses = unrolling.advance()
        reached = unrolling.reached
        logits = linear(guesses, readout)
        total = total + cross_entropy(logits, wanted[reached], reduction="sum")
        total = total - _STATE_WEIGHT * cosine_similarity(guesses, finals[reached]).sum()

        # A deeper draft only counts if those before it were right, so the likely ones go on.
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
    """The tokens that this batch's softmax is over, and where among them each of `tokens` is.

    The target's softmax is over the same ones, so the best logits are those for the full one.
    """
    ranked = network.frequencies.argsort(descending=True)[: len(network.vocabulary)]
    common, rare = ranked[:_COMMON_TOKENS], ranked[_COMMON_TOKENS:]
    if len(rare) > _RARE_TOKENS:
        rare = rare[torch.multinomial(network.frequencies[rare].sqrt(), _RARE_TOKENS)]
    candidates, columns = torch.cat([tokens, common, rare]).unique(return_inverse=True)
    return candidates, columns[: len(tokens)]
