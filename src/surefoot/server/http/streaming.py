"""Takes outputs apart for streaming, and keeps the writing of large ones off the event loop."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from starlette.responses import Response

from surefoot.frontend.requests.cancellation import run_cancellable
from surefoot.frontend.requests.outputs import CompletionOutput, Logprobs, RequestOutput
from surefoot.frontend.supervision.supervised import OutputStream
from surefoot.server.http.encoding import Json, encode_into, frame, json_response

# Up to this many choices and positions with logprobs are quicker to write than to hand to a thread.
_INLINE_SIZE = 64
_TOKENS_PER_POSITION = 64  # This many plain tokens cost about as much as one of those.
_DELTAS_PER_TURN = 256  # A reader that is behind never waits, so it must yield to other tasks.

# Not the loop's default pool, in which the bodies of new requests are parsed.
_WRITERS = ThreadPoolExecutor(32, "surefoot-write")


async def deltas(
    stream: OutputStream,
) -> AsyncGenerator[tuple[RequestOutput, CompletionOutput, bool], None]:
    """Yields each sample's delta, the output that holds it, and whether it is the sample's first.

    The stream has a prompt's logprobs only once. Here, every sample's first delta gets them.
    """
    prompt_logprobs: dict[int, Sequence[Logprobs | None] | None] = {}
    count = 0
    async for output in stream:
        for delta in output.outputs:
            if first := delta.num_tokens == len(delta.token_ids):
                scores = prompt_logprobs.setdefault(output.prompt_index, output.prompt_logprobs)
            output.prompt_logprobs = scores if first else None
            yield output, delta, first
            if (count := count + 1) % _DELTAS_PER_TURN == 0:
                await asyncio.sleep(0)


async def write_delta(
    chunks: Callable[[RequestOutput, CompletionOutput, bool], Sequence[Json]],
    output: RequestOutput,
    delta: CompletionOutput,
    first: bool,
) -> bytes | bytearray:
    """The frames of a delta's chunks."""
    if _size(output, delta, first) <= _INLINE_SIZE:
        return b"".join(map(frame, chunks(output, delta, first)))

    def write() -> bytearray:
        frames = bytearray()
        for chunk in chunks(output, delta, first):
            frames += b"data: "
            encode_into(frames, chunk)
            frames += b"\n\n"
        return frames

    return await run_cancellable(write, _WRITERS)


async def write_whole(
    content: Callable[[Sequence[RequestOutput]], object], outputs: Sequence[RequestOutput]
) -> Response:
    sizes = (_size(output, sample, True) for output in outputs for sample in output.outputs)
    if sum(sizes) <= _INLINE_SIZE:
        return json_response(content(outputs))
    return await write_large(lambda: content(outputs))


async def write_large(content: Callable[[], object]) -> Response:
    """Makes and encodes a reply in a thread."""
    body = bytearray()
    await run_cancellable(lambda: encode_into(body, content()), _WRITERS)
    return Response(memoryview(body), media_type="application/json")


def _size(output: RequestOutput, sample: CompletionOutput, with_prompt: bool) -> int:
    tokens = len(sample.token_ids) + with_prompt * len(output.prompt_token_ids)
    positions = len(output.prompt_logprobs or ()) + len(sample.logprobs or ())
    return 1 + positions + tokens // _TOKENS_PER_POSITION
