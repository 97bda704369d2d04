"""Rotary position embeddings, and the ways in which models stretch them over longer contexts.

Where transformers changes the frequencies as a sequence grows, they are chosen here once, from the
longest sequence to be served: cached keys could not follow a change.
"""

import logging
import math
from collections.abc import Iterable
from typing import Annotated, Any

import msgspec
import torch
from torch import Tensor

from surefoot.core.batch import Batch, end_position
from surefoot.core.errors import ConfigError
from surefoot.models.model import MAX_LENGTH

logger = logging.getLogger(__name__)

_Factor = Annotated[float, msgspec.Meta(ge=1e-6, le=1e9)]
_FactorOrZero = Annotated[float, msgspec.Meta(ge=0, le=1e9)]

# The settings that each type of rope needs.
_REQUIRED = {
    "default": (),
    "linear": ("factor",),
    "dynamic": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "yarn": (),
    "longrope": ("short_factor", "long_factor"),
    "proportional": (),
}


class Rope(msgspec.Struct, frozen=True, kw_only=True):
    rope_type: str
    rope_theta: Annotated[float, msgspec.Meta(gt=1, le=1e30)]
    head_dim: int
    max_position_embeddings: int
    original_max_position_embeddings: Annotated[int, msgspec.Meta(gt=1, le=MAX_LENGTH)]
    partial_rotary_factor: _Factor = 1.0
    factor: _Factor | None = None
    attention_factor: _FactorOrZero | None = None
    # These three are vLLM's, for YaRN. transformers ignores them.
    attn_factor: _Factor = 1.0
    apply_yarn_scaling: bool = True
    extrapolation_factor: _FactorOrZero = 1.0
    low_freq_factor: _FactorOrZero = 0.0
    high_freq_factor: _FactorOrZero = 0.0
    beta_fast: _Factor = 32.0
    beta_slow: _Factor = 1.0
    truncate: bool = True
    mscale: _FactorOrZero = 0.0
    mscale_all_dim: _FactorOrZero = 0.0
    short_factor: tuple[_Factor, ...] = ()
    long_factor: tuple[_Factor, ...] = ()
    # M-RoPE: how many frequencies turn with an image's time, its height and its width.
    mrope_section: tuple[int, ...] = ()

    @classmethod
    def parse(cls, *layers: dict[str, Any]) -> "Rope":
        """Later layers of settings override earlier ones. A null is as good as no entry."""
        given = {
            key: value for layer in layers for key, value in layer.items() if value is not None
        }
        given.setdefault("rope_type", given.get("type", "default"))
        given.setdefault("original_max_position_embeddings", given["max_position_embeddings"])
        rope = msgspec.convert(given, cls, strict=False)
        if rope.rope_type not in _REQUIRED:
            raise ValueError(
                f"the rope type {rope.rope_type!r} is not one of {', '.join(_REQUIRED)}"
            )
        for key in _REQUIRED[rope.rope_type]:
            if key not in given:
                raise ValueError(f"the rope type {rope.rope_type!r} needs `{key}`")
        if rope.dimensions % 2 or not 2 < rope.dimensions <= rope.head_dim:
            raise ValueError(f"rope cannot rotate {rope.dimensions} of {rope.head_dim} dimensions")
        if rope.rope_type == "longrope" and not (
            len(rope.short_factor) == len(rope.long_factor) == rope.dimensions // 2
        ):
            raise ValueError(f"short_factor and long_factor need {rope.dimensions // 2} entries")
        return rope

    @property
    def dimensions(self) -> int:
        if self.rope_type == "proportional":  # It pairs across the whole head.
            return self.head_dim
        return int(self.head_dim * self.partial_rotary_factor)

    @property
    def scaling_factor(self) -> float:
        return self.factor or self.max_position_embeddings / self.original_max_position_embeddings

    def context_length(self) -> int:
        length = self.max_position_embeddings
        if self.rope_type in ("linear", "dynamic"):
            length = int(length * self.scaling_factor)
        elif self.rope_type == "yarn":
            length = max(length, round(self.original_max_position_embeddings * self.scaling_factor))
        return min(max(length, 1), MAX_LENGTH)

    def frequencies(self, positions: int) -> Tensor:
        d, theta, factor = self.dimensions, self.rope_theta, self.scaling_factor
        original = self.original_max_position_embeddings
        if self.rope_type == "dynamic" and positions > self.max_position_embeddings:
            excess = factor * positions / self.max_position_embeddings - factor + 1
            theta *= excess ** (d / (d - 2))
        plain = (theta ** -(torch.arange(0, d, 2, dtype=torch.float64) / d)).float()

        match self.rope_type:
            case "linear":
                return plain / factor
            case "proportional":
                turning = torch.arange(d // 2) < self.partial_rotary_factor * d // 2
                return plain * turning / (self.factor or 1)
            case "llama3":
                turns = original * plain / (2 * math.pi)
                slowed = 1 - _ramp(turns, self.low_freq_factor, self.high_freq_factor)
                return plain.lerp(plain / factor, slowed)
            case "yarn":
                low, high = (
                    d * math.log(original / (2 * math.pi * turns)) / (2 * math.log(theta))
                    for turns in (self.beta_fast, self.beta_slow)
                )
                if self.truncate:
                    low, high = math.floor(low), math.ceil(high)
                slowed = _ramp(torch.arange(d // 2), max(low, 0), min(high, d - 1))
                if self.extrapolation_factor != 1:
                    slowed = 1 - (1 - slowed) * self.extrapolation_factor
                return plain.lerp(plain / factor, slowed)
            case "longrope":
                factors = self.long_factor if positions > original else self.short_factor
                return plain / torch.tensor(factors)
        return plain

    def short_context(self) -> int | None:
        """The length past which transformers switches to other frequencies, if it ever does."""
        if self.rope_type == "longrope":
            return self.original_max_position_embeddings
        return self.max_position_embeddings if self.rope_type == "dynamic" else None

    def amplitude(self) -> float:
        """The factor on the cosines and sines."""
        if self.rope_type not in ("yarn", "longrope"):
            return 1.0
        if self.attention_factor is not None:
            return self.attention_factor
        growth = math.log(max(self.scaling_factor, 1))
        if self.rope_type == "longrope":
            return math.sqrt(1 + growth / math.log(self.original_max_position_embeddings))
        if not self.apply_yarn_scaling:
            return self.attn_factor
        if self.mscale and self.mscale_all_dim:
            ratio = (1 + 0.1 * self.mscale * growth) / (1 + 0.1 * self.mscale_all_dim * growth)
            return ratio * self.attn_factor
        return (1 + 0.1 * growth) * self.attn_factor


class RopeTable:
    """A table of cosines and sines, `[positions, 2, dimensions / 2]`, filled as far as it is used.

    For a long context it takes hundreds of MB, but on a CPU unwritten memory costs nothing.
    """

    _CHUNK = 1024  # Fixed chunks give the same bits, however far the table is filled at a time.

    def __init__(self, rope: Rope, positions: int, device: torch.device) -> None:
        self._frequencies, self._amplitude = rope.frequencies(positions), rope.amplitude()
        self._positions, self._sections = positions, rope.mrope_section
        shape = positions, 2, len(self._frequencies)
        try:
            self.table = torch.empty(shape, dtype=torch.float32, device=device)
        except RuntimeError as error:
            raise ConfigError(
                f"There is no memory for the rope table of a context of {positions:,} tokens. "
                "Lower --max-model-len."
            ) from error
        self._filled = 0
        # A GPU commits the memory anyway, and a later copy to it would stall the steps in flight.
        self.fill(1 if device.type == "cpu" else positions)

    def fill(self, positions: int) -> None:
        while self._filled < min(positions, self._positions):
            part = self.table[self._filled : min(self._filled + self._CHUNK, self._positions)]
            rows = torch.arange(self._filled, self._filled + len(part))
            angles = (rows[:, None] * self._frequencies).double()  # In float32, as in training.
            part[:, 0], part[:, 1] = angles.cos() * self._amplitude, angles.sin() * self._amplitude
            self._filled += len(part)

    def add_spare_entries(self, count: int, default_sections: tuple[int, ...]) -> None:
        """Makes room for `mix`. It must precede the recording of any pass."""
        self._sections = self._sections or default_sections
        if len(self._sections) != 3:
            raise ValueError("mrope_section must have three entries")
        longer = self.table.new_empty(self._positions + count, *self.table.shape[1:])
        longer[: self._filled] = self.table[: self._filled]
        self.table.data = longer  # The layers hold this tensor.

    def mix(self, spare: int, positions: Tensor) -> int:
        """Fills spare entries, from the `spare`th on, for M-RoPE's `[3, count]` positions.

        The frequencies take turns among the three. Returns the first entry's place in the table.
        """
        self.fill(int(positions.max()) + 1)
        pairs = torch.arange(len(self._frequencies))
        axes = (pairs % 3).where(pairs // 3 < torch.tensor(self._sections)[pairs % 3], 0)
        index = positions[axes].T[:, None].expand(-1, 2, -1).to(self.table.device)
        first = self._positions + spare
        self.table[first : first + len(index)] = self.table.gather(0, index)
        return first


class RopeTables(dict[Rope, RopeTable]):
    """A model's rope tables. Layers with the same settings share one."""

    def __init__(self, ropes: Iterable[Rope], positions: int, device: torch.device) -> None:
        super().__init__({rope: RopeTable(rope, positions, device) for rope in set(ropes)})

    def fill(self, batch: Batch) -> None:
        end = end_position(batch)
        for rotations in self.values():
            rotations.fill(end)


def warn_of_long_frequencies(ropes: Iterable[tuple[str, int | None]], max_model_len: int) -> None:
    """`ropes` gives each one's type and its `short_context`."""
    for rope_type, short in ropes:
        if short and max_model_len > short:
            logger.warning(
                "The context is %d tokens, so every request uses the %s rope frequencies for long "
                "sequences. transformers uses them only past %d tokens, so its answers to shorter "
                "prompts differ. To match those, give --max-model-len %d.",
                *(max_model_len, rope_type, short, short),
            )
            return


def _ramp(x: Tensor, low: float, high: float) -> Tensor:
    return ((x - low) / (high - low or 0.001)).clamp(0, 1)
