"""/generate."""

import time
from collections.abc import AsyncGenerator, Iterator, Sequence
from functools import partial
from itertools import accumulate

from surefoot.frontend.requests.inputs import Request
from surefoot.frontend.requests.outputs import CompletionOutput, Logprobs, RequestOutput, best
from surefoot.frontend.requests.params import SamplingParams
from surefoot.frontend.supervision.supervised import OutputStream
from surefoot.server.http.encoding import DONE, LOWEST_LOGPROB, Json, packed
from surefoot.server.http.errors import openai_failure
from surefoot.server.http.exchange import EventStream
from surefoot.server.http.routes import Answer, Route
from surefoot.server.http.streaming import deltas, write_delta, write_whole
from surefoot.server.service import Service
from surefoot.server.sglang.fields import GenerateBody


async def generate(service: Service, body: GenerateBody) -> Answer:
    """Continue one prompt or a batch, with no chat template and no defaults from the model."""
    prompts, batch = body.prompts()
    build = partial(body.requests, service, prompts, batch)
    requests = await service.engine.prepare(build) if batch or body.image_data else build()
    stream = await service.submit(requests)
    generation = _Generation(service, body, requests, stream)
    several = batch or requests[0].params.n > 1
    if body.stream:
        return EventStream(stream, generation.frames(several), openai_failure)
    with stream:
        outputs = await stream.results()

    def content(outputs: Sequence[RequestOutput]) -> Json | Iterator[Json]:
        replies = (generation.reply(out, sample) for out in outputs for sample in out.outputs)
        return replies if several else next(replies)

    return await write_whole(content, outputs)


class _Generation:
    def __init__(
        self, service: Service, body: GenerateBody, requests: list[Request], stream: OutputStream
    ) -> None:
        self._stream = stream
        self._service = service
        self._with_text = body.return_text_in_logprobs
        self._params = [request.params for request in requests]

    async def frames(self, indexed: bool) -> AsyncGenerator[bytes | bytearray, None]:
        first_index = [0, *accumulate(params.n for params in self._params)]
        cumulative = not self._service.config.incremental_streaming_output
        so_far: dict[int, Json] = {}

        def chunks(output: RequestOutput, delta: CompletionOutput, first: bool) -> list[Json]:
            index = first_index[output.prompt_index] + delta.index
            reply = self.reply(output, delta)
            if cumulative:
                _prepend(so_far.pop(index, None), reply)
                if not delta.finish_reason:
                    so_far[index] = reply
            return [reply | {"index": index} if indexed else reply]

        async for output, delta, first in deltas(self._stream):
            yield await write_delta(chunks, output, delta, first)
        yield DONE

    def reply(self, output: RequestOutput, sample: CompletionOutput) -> Json:
        params = self._params[output.prompt_index]
        meta: Json = {
            "id": output.request_id,
            "finish_reason": _finish_reason(sample),
            "prompt_tokens": len(output.prompt_token_ids),
            "completion_tokens": sample.num_tokens,
            "cached_tokens": output.num_cached_tokens,
            "num_retractions": sample.num_preemptions,
        }
        if params.logprobs is not None:
            start = params.score_from
            scores = (output.prompt_logprobs or [])[start:]
            meta |= self._scores("input", params, output.prompt_token_ids[start:], scores)
            meta |= self._scores("output", params, sample.token_ids, sample.logprobs or [])
        if sample.finish_reason:
            meta["e2e_latency"] = time.time() - output.metrics.arrival_time
            meta["weight_versions"] = spans = sample.weight_versions
            meta["weight_version"] = spans[-1].version if spans else self._stream.weights.version
            if self._service.engine.info.config.speculation:
                meta["spec_verify_ct"] = sample.num_steps
                meta["spec_accept_length"] = sample.num_tokens / max(sample.num_steps, 1)
                meta["spec_accept_rate"] = sample.num_accepted / max(sample.num_drafted, 1)
        return {"text": sample.text, "output_ids": sample.token_ids, "meta_info": meta}

    def _scores(
        self,
        side: str,
        params: SamplingParams,
        ids: list[int],
        positions: Sequence[Logprobs | None],
    ) -> Json:
        def triple(id: int, position: Logprobs | None) -> tuple[float | None, int, str | None]:
            text = self._service.engine.tokenizer.token_text(id) if self._with_text else None
            return max(position[id].logprob, LOWEST_LOGPROB) if position else None, id, text

        own = (triple(id, position) for id, position in zip(ids, positions, strict=False))
        scores: Json = {f"{side}_token_logprobs": own}
        if top := params.logprobs:
            scores[f"{side}_top_logprobs"] = (
                position and packed([triple(id, position) for id, _ in best(position, top)])
                for position in positions
            )
        if asked := params.token_ids_logprob:
            scores[f"{side}_token_ids_logprobs"] = (
                position and packed([triple(id, position) for id in asked])
                for position in positions
            )
        return scores


def _prepend(earlier: Json | None, reply: Json) -> None:
    """Makes a delta cumulative: its text and its arrays are all that grows."""
    meta = reply["meta_info"]
    for key in [key for key, value in meta.items() if isinstance(value, Iterator)]:
        meta[key] = [*(earlier["meta_info"][key] if earlier else ()), *meta[key]]
    if earlier:
        reply |= {key: earlier[key] + reply[key] for key in ("text", "output_ids")}


def _finish_reason(sample: CompletionOutput) -> Json | None:
    match sample.finish_reason:
        case "stop":
            matched = sample.token_ids[-1] if sample.stop_reason is None else sample.stop_reason
            return {"type": "stop", "matched": matched}
        case "length":
            return {"type": "length", "length": sample.num_tokens}
        case "abort":
            return {"type": "abort", "message": "Aborted", "status_code": None}
    return None


ROUTES = [Route(["POST", "PUT"], ["/generate"], generate, GenerateBody)]
