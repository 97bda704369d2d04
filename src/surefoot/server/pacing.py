"""Takes outputs apart for streaming, and keeps the writing of large ones off the event loop."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Sequence
from dataclasses import replace
from typing import TypeVar

from surefoot.frontend.async_engine import OutputStream
from surefoot.frontend.outputs import CompletionOutput, Logprobs, RequestOutput

T = TypeVar("T")

_LIGHT = 64  # Choices and scored tokens that take less time to write than to hand to a thread.


async def deltas(
    stream: OutputStream, interval: int
) -> AsyncGenerator[tuple[RequestOutput, CompletionOutput, bool], None]:
    """Each delta with its prompt's output, and whether it is its sample's first.

    A first delta comes at once, and with the prompt's logprobs. Later ones are joined until they
    hold `interval` tokens.
    """
    prompt_logprobs: dict[int, list[Logprobs | None] | None] = {}
    held: dict[tuple[int, int], CompletionOutput | None] = {}  # Has each sample that has begun.
    async for output in stream:
        scores = prompt_logprobs.setdefault(output.prompt_index, output.prompt_logprobs)
        for delta in output.outputs:
            sample = (output.prompt_index, delta.index)
            first = sample not in held
            if earlier := held.get(sample):
                delta = _join(earlier, delta)
            due = first or len(delta.token_ids) >= interval or delta.finish_reason
            held[sample] = None if due else delta
            if due:
                output.prompt_logprobs = scores if first else None
                yield output, delta, first


def _join(earlier: CompletionOutput, later: CompletionOutput) -> CompletionOutput:
    joined = replace(
        later, text=earlier.text + later.text, token_ids=earlier.token_ids + later.token_ids
    )
    if earlier.logprobs is not None:
        joined.logprobs = earlier.logprobs + (later.logprobs or [])
        joined.text_offsets = (earlier.text_offsets or []) + (later.text_offsets or [])
    return joined


async def write_delta(
    write: Callable[[RequestOutput, CompletionOutput, bool], bytes],
    output: RequestOutput,
    delta: CompletionOutput,
    first: bool,
) -> bytes:
    if _weight(output, delta) <= _LIGHT:
        return write(output, delta, first)
    return await asyncio.to_thread(write, output, delta, first)


async def write_whole(
    write: Callable[[Sequence[RequestOutput]], T], outputs: Sequence[RequestOutput]
) -> T:
    if sum(_weight(output, sample) for output in outputs for sample in output.outputs) <= _LIGHT:
        return write(outputs)
    return await asyncio.to_thread(write, outputs)


def _weight(output: RequestOutput, sample: CompletionOutput) -> int:
    return 1 + len(output.prompt_logprobs or ()) + len(sample.logprobs or ())
