"""IBM's MLP speculator: one small stage for each token ahead, and no attention."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Annotated, TypeVar

import torch
from msgspec import Meta, Struct
from torch import Tensor

from surefoot.backends.ops import Rows
from surefoot.models.caches import LayerCaches
from surefoot.models.heads.base import Head, Target
from surefoot.models.loader import Loader
from surefoot.models.model import Count, Size

_EPS = 1e-6

T = TypeVar("T")


class MlpSpeculatorConfig(Struct, kw_only=True):
    vocab_size: Size = 32000
    emb_dim: Size = 4096
    inner_dim: Annotated[int, Meta(ge=0, le=2**22)] = 0  # Zero stands for `emb_dim`.
    n_predict: Count = 3
    tie_weights: bool = False
    scale_input: bool = False


class MlpSpeculator(Head):
    config_type = MlpSpeculatorConfig

    def __init__(
        self, config: MlpSpeculatorConfig, load: Loader, target: Target, max_model_len: int
    ) -> None:
        target.check(config.emb_dim, config.vocab_size)
        self.ops, self.vocab_size, self.depth = load.backend, config.vocab_size, config.n_predict
        self.hidden_size = inner = config.inner_dim or config.emb_dim
        root = "speculator." if load.has("speculator.proj.0") else ""

        def stages(part: str, read: Callable[[str], T], first: int = 0) -> list[T]:
            names = [f"{root}{part}.{stage}" for stage in range(first, config.n_predict)]
            if config.tie_weights and names:
                # Savers keep one of the copies, or all of them.
                load.ignore(*(f"{name}.{kind}" for name in names for kind in ("weight", "bias")))
                names = [next(filter(load.has, names), names[0])] * len(names)
            return list(map(functools.cache(read), names))

        self.embeddings = stages("emb", lambda name: load.linear({name: self.vocab_size}, inner))
        self.outputs = stages("head", lambda name: load.linear({name: self.vocab_size}, inner))
        self.projections = [
            load.linear({f"{root}proj.0": inner}, config.emb_dim),
            *stages("proj", lambda name: load.linear({name: inner}, inner), first=1),
        ]
        self.gains = stages("ln", lambda name: load.vector(f"{name}.weight", inner))
        self.biases = stages("ln", lambda name: load.vector(f"{name}.bias", inner))

        # The norm cancels a common factor, so only the token's weight against the state's matters.
        state_weight = 0.5 ** (0.5 / config.n_predict)
        self.token_weight = math.sqrt((1 - state_weight**2) * inner / 2) / state_weight
        self.input_gain = None
        if config.scale_input:
            self.input_gain = torch.full([config.emb_dim], 0.5**0.5, device=self.ops.device)

    def forward(
        self, stage: int, states: Sequence[Tensor], rows: Rows, caches: Sequence[LayerCaches]
    ) -> Tensor:
        ops, (state,) = self.ops, states
        if stage == 0 and self.input_gain is not None:
            state = ops.rms_norm(state, self.input_gain, _EPS)
        token = ops.embed(self.embeddings[stage], rows, self.token_weight)
        x = ops.linear(state, self.projections[stage], residual=token)
        return ops.activate(ops.rms_norm(x, self.gains[stage], _EPS), self.biases[stage], "gelu")
