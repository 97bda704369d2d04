"""/v1/completions."""

from collections.abc import Mapping, Sequence
from typing import ClassVar

from surefoot.frontend.requests.inputs import Request
from surefoot.frontend.requests.outputs import CompletionOutput, Logprobs, RequestOutput
from surefoot.frontend.text.detokenizer import decode_with_offsets
from surefoot.server.http.encoding import Json
from surefoot.server.http.routes import Answer, Route
from surefoot.server.openai.envelope import Envelope, ending
from surefoot.server.openai.fields import GenerationBody
from surefoot.server.openai.logprobs import LogprobWriter, prompt_logprobs
from surefoot.server.service import Service, split_prompts


class CompletionBody(GenerationBody, kw_only=True):
    refused: ClassVar[Mapping[str, str]] = {
        **GenerationBody.refused,
        "suffix": "write the model's own fill-in-the-middle tokens into the prompt",
    }

    prompt: str | list[int | str | list[int]]
    max_tokens: int | None = 16
    add_special_tokens: bool = True
    echo: bool = False
    logprobs: int | None = None

    def spelling(self) -> Mapping[str, str]:
        echoed = {"prompt_logprobs": "logprobs"} if self.prompt_logprobs is None else {}
        return {**super().spelling(), **echoed}


async def complete(service: Service, body: CompletionBody) -> Answer:
    """Continue one prompt or several."""
    wanted = [body.prompt_logprobs, body.logprobs if body.echo else None]
    most = -1 if -1 in wanted else max((top for top in wanted if top is not None), default=None)
    params = body.params(
        service,
        max_tokens=body.max_tokens,
        logprobs=body.logprobs,
        prompt_logprobs=most,
    )
    id = body.reply_id("cmpl-")
    requests = [
        Request(prompt, params, id, body.add_special_tokens, body.cache_salt, body.priority)
        for prompt in split_prompts(body.prompt, "prompt")
    ]
    stream = await service.submit(requests)
    return await _Completion(service, body, id).answer(stream)


class _Completion(Envelope):
    reply_object = chunk_object = "text_completion"
    _body: CompletionBody

    def __init__(self, service: Service, body: CompletionBody, id: str) -> None:
        super().__init__(service, body, id)
        self._tokenizer = service.engine.tokenizer
        self._writer = LogprobWriter(
            self._tokenizer, body.logprobs or 0, body.tokens_as_ids(service)
        )
        self._echoes: dict[int, tuple[str, list[int]]] = {}

    def choice(self, output: RequestOutput, sample: CompletionOutput) -> Json:
        return {"prompt_logprobs": None} | self._choice(output, sample, first=True)

    def chunks(self, output: RequestOutput, delta: CompletionOutput, first: bool) -> list[Json]:
        return [{"choices": [self._choice(output, delta, first)]}]

    def _choice(self, output: RequestOutput, sample: CompletionOutput, first: bool) -> Json:
        body = self._body
        echo, echo_offsets = self._echo(output) if body.echo else ("", [])
        choice = {
            "index": output.prompt_index * body.n + sample.index,
            "text": echo + sample.text if first else sample.text,
            "logprobs": None,
            **ending(sample),
        }
        if body.logprobs is not None:
            ids = sample.token_ids
            parts: list[Sequence[Logprobs | None]] = [sample.logprobs or ()]
            offsets = [len(echo) + offset for offset in sample.text_offsets or ()]
            if body.echo and first:
                ids = output.prompt_token_ids + ids
                parts.insert(0, output.prompt_logprobs or ())
                offsets = echo_offsets + offsets
            choice["logprobs"] = self._writer.for_completion(ids, parts, offsets)
        if body.return_token_ids:
            choice["token_ids"] = sample.token_ids
            choice["prompt_token_ids"] = output.prompt_token_ids if first else None
        if body.prompt_logprobs is not None and first:
            choice["prompt_logprobs"] = prompt_logprobs(
                output.prompt_logprobs, body.prompt_logprobs
            )
        return choice

    def _echo(self, output: RequestOutput) -> tuple[str, list[int]]:
        """The prompt as it was sent if that was text, and where each of its tokens starts."""
        if output.prompt_index not in self._echoes:
            text, offsets = decode_with_offsets(self._tokenizer, output.prompt_token_ids)
            if output.prompt is not None and self._body.truncate_prompt_tokens is None:
                added = max(text.find(output.prompt), 0)  # The tokenizer's own BOS, say.
                text = output.prompt
                offsets = [min(max(offset - added, 0), len(text)) for offset in offsets]
            self._echoes[output.prompt_index] = text, offsets
        return self._echoes[output.prompt_index]


ROUTES = [Route(["POST"], ["/v1/completions"], complete, CompletionBody)]
