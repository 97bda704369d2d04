"""What surrounds the choices of a completion or a chat completion: ids, usage and frames."""

import time
from collections.abc import AsyncGenerator, Collection, Sequence
from functools import partial

from starlette.responses import Response

from surefoot.frontend.requests.outputs import CompletionOutput, RequestOutput
from surefoot.frontend.supervision.supervised import OutputStream
from surefoot.server.http.encoding import DONE, Json, frame
from surefoot.server.http.errors import openai_failure
from surefoot.server.http.exchange import EventStream
from surefoot.server.http.streaming import deltas, write_delta, write_whole
from surefoot.server.openai.fields import GenerationBody, StreamOptions
from surefoot.server.service import Service


class Envelope:
    """Sends one request's choices, as one reply or as chunks. A subclass writes the choices."""

    reply_object: str
    chunk_object: str

    def __init__(self, service: Service, body: GenerationBody, id: str) -> None:
        self._service = service
        self._body = body
        self._id = id
        self._created = int(time.time())

    def choice(self, output: RequestOutput, sample: CompletionOutput) -> Json:
        raise NotImplementedError

    def chunks(self, output: RequestOutput, delta: CompletionOutput, first: bool) -> list[Json]:
        """The chunks that a sample's delta calls for, without their ids and usage."""
        raise NotImplementedError

    def extras(self, output: RequestOutput) -> Json:
        """Further fields of a whole reply, given its first prompt's output."""
        return {}

    async def answer(self, stream: OutputStream) -> Response | EventStream:
        if self._body.stream:
            return EventStream(stream, self._frames(stream), openai_failure)
        with stream:
            outputs = await stream.results()
        return await write_whole(partial(self._reply, stream), outputs)

    def _head(self, kind: str, stream: OutputStream) -> Json:
        return {
            "id": self._id,
            "object": kind,
            "created": self._created,
            "model": self._service.name,
            "system_fingerprint": self._service.fingerprint(stream),
        }

    def _reply(self, stream: OutputStream, outputs: Sequence[RequestOutput]) -> Json:
        choices = (self.choice(output, sample) for output in outputs for sample in output.outputs)
        usage = _total_usage(outputs, [sample for output in outputs for sample in output.outputs])
        content = {"choices": choices, "usage": usage} | self.extras(outputs[0])
        return self._head(self.reply_object, stream) | content | _metadata(stream)

    async def _frames(self, stream: OutputStream) -> AsyncGenerator[bytes | bytearray, None]:
        head = self._head(self.chunk_object, stream)
        options = self._body.stream_options or StreamOptions()
        usage_in_chunks = options.continuous_usage_stats and options.include_usage is not False
        outputs: dict[int, RequestOutput] = {}
        samples: dict[tuple[int, int], CompletionOutput] = {}

        def chunks(output: RequestOutput, delta: CompletionOutput, first: bool) -> list[Json]:
            head["system_fingerprint"] = self._service.fingerprint(stream)
            chunks = [head | chunk for chunk in self.chunks(output, delta, first)]
            if delta.finish_reason:
                chunks[-1] |= _metadata(stream)
            for chunk in chunks if usage_in_chunks else ():
                chunk["usage"] = _choice_usage(output, delta, counted=chunk is chunks[-1])
            return chunks

        async for output, delta, first in deltas(stream):
            if delta.finish_reason:
                outputs[output.prompt_index] = output
                samples[output.prompt_index, delta.index] = delta
            yield await write_delta(chunks, output, delta, first)
        if options.include_usage:
            usage = _total_usage(outputs.values(), samples.values())
            yield frame(head | {"choices": [], "usage": usage}) + DONE
        else:
            yield DONE


def ending(sample: CompletionOutput) -> Json:
    """A choice's `finish_reason`, its stop under vLLM's name and SGLang's, and its weights."""
    if sample.finish_reason is None:
        return {"finish_reason": None}
    stop = sample.stop_reason
    fields = {"finish_reason": sample.finish_reason, "stop_reason": stop, "matched_stop": stop}
    return fields | {"weight_versions": sample.weight_versions}


def _metadata(stream: OutputStream) -> Json:
    return {"metadata": {"weight_version": stream.weights.version}}


def _total_usage(outputs: Collection[RequestOutput], samples: Collection[CompletionOutput]) -> Json:
    return _usage(
        prompt=sum(len(output.prompt_token_ids) for output in outputs),
        cached=sum(output.num_cached_tokens for output in outputs),
        generated=sum(output.num_generated_tokens for output in outputs),
        drafted=sum(sample.num_drafted for sample in samples),
        accepted=sum(sample.num_accepted for sample in samples),
    )


def _choice_usage(output: RequestOutput, delta: CompletionOutput, counted: bool) -> Json:
    """One choice's usage so far. If a delta makes several chunks, only the last is `counted`."""
    prompt, cached = len(output.prompt_token_ids), output.num_cached_tokens
    generated = delta.num_tokens - (0 if counted else len(delta.token_ids))
    return _usage(prompt, cached, generated, delta.num_drafted, delta.num_accepted)


def _usage(prompt: int, cached: int, generated: int, drafted: int, accepted: int) -> Json:
    return {
        "prompt_tokens": prompt,
        "completion_tokens": generated,
        "total_tokens": prompt + generated,
        "prompt_tokens_details": {"cached_tokens": cached},
        "completion_tokens_details": {
            "accepted_prediction_tokens": accepted,
            "rejected_prediction_tokens": drafted - accepted,
        },
    }
