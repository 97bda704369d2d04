"""Takes outputs apart for streaming, and keeps the writing of large ones off the event loop."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Sequence
from typing import TypeVar

from surefoot.frontend.requests.outputs import CompletionOutput, Logprobs, RequestOutput
from surefoot.frontend.supervision.supervised import OutputStream

T = TypeVar("T")

# Up to this many choices and positions with logprobs are quicker to write than to hand to a thread.
_INLINE_SIZE = 64


async def deltas(
    stream: OutputStream,
) -> AsyncGenerator[tuple[RequestOutput, CompletionOutput, bool], None]:
    """Yields each sample's delta, the output that holds it, and whether it is the sample's first.

    The stream has a prompt's logprobs only once. Here, every sample's first delta gets them.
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
    if _size(output, delta) <= _INLINE_SIZE:
        return write(output, delta, first)
    return await asyncio.to_thread(write, output, delta, first)


async def write_whole(
    write: Callable[[Sequence[RequestOutput]], T], outputs: Sequence[RequestOutput]
) -> T:
    if (
        sum(_size(output, sample) for output in outputs for sample in output.outputs)
        <= _INLINE_SIZE
    ):
        return write(outputs)
    return await asyncio.to_thread(write, outputs)


def _size(output: RequestOutput, sample: CompletionOutput) -> int:
    return 1 + len(output.prompt_logprobs or ()) + len(sample.logprobs or ())
