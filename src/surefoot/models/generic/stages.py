"""Runs one pipeline stage's layers of a network, inside transformers' own loop over all."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, NoReturn

from torch import Tensor, nn

from surefoot.models.generic.network import text_decoder
from surefoot.models.stage import Stage


class _StageEnded(Exception):
    pass


def find_layers(network: Any, count: int) -> list[nn.Module]:
    """Empty if the decoder has no list of that many modules."""
    lists = (each for each in text_decoder(network).modules() if isinstance(each, nn.ModuleList))
    return next((list(each) for each in lists if len(each) == count), [])


@contextmanager
def tapping(layers: Sequence[nn.Module]) -> Iterator[dict[int, Tensor]]:
    """Collects each layer's input, and the last one's output."""
    tapped: dict[int, Tensor] = {}

    def before(layer: nn.Module, args: Any) -> None:
        tapped[layers.index(layer)] = args[0].clone()

    def after(layer: nn.Module, args: Any, result: Any) -> None:
        tapped[len(layers)] = (result[0] if isinstance(result, tuple) else result).clone()

    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(before))
        if layers:
            hooks.enter_context(layers[-1].register_forward_hook(after))
        yield tapped


@contextmanager
def only(
    stage: Stage, layers: Sequence[nn.Module], tuples: Mapping[nn.Module, int], x: Tensor | None
) -> Iterator[None]:
    """Earlier layers do nothing, the stage's first gets `x`, and a later one ends the block.

    `tuples` has the length of each layer's result, if that is a tuple.
    """

    def skip(length: int, states: Tensor, *args: Any, **kwargs: Any) -> Any:
        return (states, *[None] * (length - 1)) if length else states

    def enter(layer: nn.Module, args: Any) -> Any:
        assert x is not None
        return x.view_as(args[0]).clone(), *args[1:]

    def stop(*args: Any, **kwargs: Any) -> NoReturn:
        raise _StageEnded

    forwards: dict[nn.Module, Any] = {
        layer: partial(skip, tuples.get(layer, 0)) for layer in layers[: stage.first]
    }
    if stage.end is not None:
        forwards[layers[stage.end]] = stop
    with ExitStack() as undo, suppress(_StageEnded):
        for layer, forward in forwards.items():
            layer.forward = forward
            undo.callback(delattr, layer, "forward")
        if stage.first:
            undo.enter_context(layers[stage.first].register_forward_pre_hook(enter, prepend=True))
        yield
