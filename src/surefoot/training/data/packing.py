"""Samples packed end to end, without padding."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from surefoot.training.data.samples import Sample


class PackedRows(NamedTuple):
    """One row per token. A head reads row t's taps and token t + 1, and guesses token t + 2."""

    tokens: Tensor
    taps: Tensor  # [rows, 3, hidden]: the target's hidden states at three layers.
    finals: Tensor  # [rows, hidden]: its hidden state after the final norm.
    positions: Tensor
    following: Tensor  # How many rows of its sample come after a row.
    answered: Tensor  # Whether the target generated the next token, or the prompt holds it.
    lengths: list[int]

    @classmethod
    def pack(cls, samples: Sequence[Sample], device: torch.device) -> "PackedRows":
        positions = [torch.arange(len(sample.tokens)) for sample in samples]
        answered = [p + 1 >= s.prompt_length for p, s in zip(positions, samples, strict=True)]
        states = torch.cat([sample.states for sample in samples]).to(device).float()
        return cls(
            tokens=torch.cat([sample.tokens for sample in samples]).to(device),
            taps=states[:, :-1],
            finals=states[:, -1],
            positions=torch.cat(positions).to(device),
            following=torch.cat([p.flip(0) for p in positions]).to(device),
            answered=torch.cat(answered).to(device),
            lengths=list(map(len, positions)),
        )
