"""Cuts a model's layers into pipeline stages."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple, Self

from surefoot.core.errors import ConfigError
from surefoot.models.stage import Stage

_SETTING = "--pipeline-layer-partition"
_SAMPLER_WEIGHTS = 64  # For each token of the vocabulary, a draw counts as this many weights.


class Outline(NamedTuple):
    """A model's work, as the weights of its matrices and experts, and where it cannot be cut."""

    layers: Sequence[int]
    output: int  # All that follows the layers.
    ties: dict[int, str]  # The layers at which no stage can begin, each with the reason.

    @classmethod
    def of(cls, layers: Sequence[int], vocab: int, hidden: int, ties: dict[int, str]) -> Self:
        return cls(layers, vocab * (hidden + _SAMPLER_WEIGHTS), ties)


def partition(name: str, outline: Outline, count: int, given: str | None) -> list[Stage]:
    """`given` is each stage's number of layers, as in "19,13". Otherwise the work is balanced."""
    cuts = [layer for layer in range(1, len(outline.layers)) if layer not in outline.ties]
    if count > len(cuts) + 1:
        reasons = ["a stage needs at least one layer", *dict.fromkeys(outline.ties.values())]
        raise ConfigError(
            f"{name} cannot be cut into {count} stages: {', and '.join(reasons)}. Use a "
            f"--pipeline-parallel-size of at most {len(cuts) + 1}."
        )
    firsts = _parse(given, outline, count) if given else _balance(outline, cuts, count)
    return [Stage(first, end) for first, end in pairwise([*firsts, None]) if first is not None]


def _parse(given: str, outline: Outline, count: int) -> list[int]:
    words, layers = [word.strip() for word in given.split(",")], len(outline.layers)
    sizes = [int(word) if word.isdecimal() and len(word) < 9 else 0 for word in words]
    if len(sizes) != count or sum(sizes) != layers or not all(sizes):
        raise ConfigError(
            f"{_SETTING} (or VLLM_PP_LAYER_PARTITION, or SGLANG_PP_LAYER_PARTITION) must be "
            f"{count} positive numbers that add up to the model's {layers} layers, not {given!r}."
        )
    firsts = list(accumulate(sizes[:-1], initial=0))
    for first in firsts[1:]:
        if reason := outline.ties.get(first):
            raise ConfigError(f"{_SETTING} cannot begin a stage at layer {first}: {reason}.")
    return firsts


def _balance(outline: Outline, cuts: list[int], count: int) -> list[int]:
    """The first layers for which the slowest stage is quickest, and then the next slowest."""
    before, layers = list(accumulate(outline.layers, initial=0)), len(outline.layers)
    before[layers] += outline.output
    # By where the stages so far end: their work, largest first, and their first layers.
    best: dict[int, tuple[list[int], list[int]]] = {0: ([], [])}
    for ends in [*[cuts] * (count - 1), [layers]]:
        best = {
            end: min(
                (sorted([*work, before[end] - before[first]], reverse=True), [*firsts, first])
                for first, (work, firsts) in best.items()
                if first < end
            )
            for end in ends
            if end > min(best)
        }
    return best[layers][1]
