"""Takes outputs apart for streaming, and keeps the writing of large ones off the event loop."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Sequence
from typing import TypeVar

from surefoot.frontend.requests.outputs import CompletionOutput, Logprobs, RequestOutput
from surefoot.frontend.supervision.supervised import OutputStream

T = TypeVar("T")

_LIGHT = 64  # Choices and scored tokens that take less time to write than to hand to a thread.


async def deltas(
    stream: OutputStream,
) -> AsyncGenerator[tuple[RequestOutput, CompletionOutput, bool], None]:
    """Each delta with its prompt's output, and whether it is its sample's first.

    Each first delta comes with the prompt's logprobs.
    """
    prompt_logprobs: dict[int, list[Logprobs | None] | None] = {}
    async for output in stream:
        for delta in output.outputs:
            if first := delta.num_tokens == len(delta.token_ids):
                scores = prompt_logprobs.setdefault(output.prompt_index, output.prompt_logprobs)
            output.prompt_logprobs = scores if first else None
            yield output, delta, first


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
