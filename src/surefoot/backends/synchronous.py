"""Overlapping steps on a backend that finishes each call before it returns."""

from typing import NamedTuple

import torch
from msgspec.structs import replace
from torch import Tensor

from surefoot.core.batch import Batch
from surefoot.core.draws import Drawn


class FinishedDraws(NamedTuple):
    """`PendingDraws` that need no waiting."""

    drawn: list[Drawn]

    @property
    def tokens(self) -> Tensor:
        return torch.tensor([drawn.token for drawn in self.drawn], dtype=torch.int32)

    def result(self) -> list[Drawn]:
        return self.drawn


def fill_placeholders(batch: Batch, last_tokens: Tensor | None) -> Batch:
    """Replace each negative token `~i` by `last_tokens[i]`."""
    if last_tokens is None:
        return batch
    known = last_tokens.tolist()
    return [
        span
        if (last := span.tokens[-1]) >= 0  # Only the last can be one.
        else replace(span, tokens=[*span.tokens[:-1], known[~last]])
        for span in batch
    ]
