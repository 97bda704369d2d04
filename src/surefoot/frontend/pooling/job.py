"""One call to embed, classify or score: its requests to the engine, and then their results."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from surefoot.core.errors import InvalidRequest
from surefoot.core.messages import EngineInfo
from surefoot.core.pooling import Finish, Method, Pooler, Task
from surefoot.frontend.pooling.texts import Encoded, TextEncoder
from surefoot.frontend.pooling.types import PoolingParams
from surefoot.frontend.requests.cancellation import check_cancelled
from surefoot.frontend.requests.inputs import PoolingRequest, Request
from surefoot.frontend.requests.params import SamplingParams
from surefoot.frontend.requests.processor import token_ids
from surefoot.frontend.requests.size_limit import InputLimit
from surefoot.frontend.requests.state import RequestState
from surefoot.frontend.text.template import Chat
from surefoot.frontend.text.tokenizer import Tokenizer

_NO_TOKENS = SamplingParams(max_tokens=0, detokenize=False)
_DOCUMENT_PROMPTS = ("document", "passage", "corpus")  # As sentence-transformers tries them.


class Result(NamedTuple):
    data: np.ndarray  # float32. NaN if a request has failed.
    requests: Sequence[RequestState]  # A score may come from two embeddings.

    @property
    def token_ids(self) -> list[int]:
        return [id for request in self.requests for id in request.prompt_token_ids]


class Job(NamedTuple):
    requests: list[Request]
    results: Callable[[Sequence[RequestState]], list[Result]]  # Takes them, once they have ended.


class Jobs:
    """Makes jobs for one model. `limit` bounds the tokens of all of them together."""

    def __init__(
        self, tokenizer: Tokenizer, info: EngineInfo, limit: InputLimit | None = None
    ) -> None:
        if info.pooler is None:
            raise InvalidRequest(
                "This model was started to generate text. To embed, classify or score with it, "
                "start it with --runner pooling, or with --convert embed or classify.",
                "model",
            )
        self.pooler: Pooler = info.pooler
        self._tokenizer = tokenizer
        self._context, self._limit = info.context_limit, limit
        self._texts = TextEncoder(tokenizer, info.pooler, info.context_limit)

    def pool(self, inputs: Sequence[Request], params: Sequence[PoolingParams]) -> Job:
        """`inputs` are requests whose `params` do not count."""
        requests = _each(self._request, inputs, params)

        def results(states: Sequence[RequestState]) -> list[Result]:
            return [Result(self._data(s, p), [s]) for s, p in zip(states, params, strict=True)]

        return Job(requests, results)

    def score(
        self, queries: Sequence[str], documents: Sequence[str], params: PoolingParams, like: Request
    ) -> Job:
        """Scores pairs, or one query with each document. The requests are otherwise `like` this."""
        if len(queries) not in (1, len(documents)):
            raise InvalidRequest(
                f"There are {len(queries)} queries for {len(documents)} documents. Give one query, "
                "or one for each.",
                "prompt",
            )
        if not all(isinstance(text, str) for text in (*queries, *documents)):
            raise InvalidRequest("Queries and documents must be text.", "prompt")
        if self.pooler.kind == "embed":
            return self._similarities(queries, documents, params, like)
        if len(self.pooler.labels) != 1:
            raise InvalidRequest(
                f"This model has {len(self.pooler.labels)} labels, and a score needs exactly one. "
                "Use classify.",
                "model",
            )
        params = replace(params, task="classify")

        def request(query: str, document: str) -> Request:
            return self._encoded(self._texts.encode_pair(query, document, params), like, params)

        def results(states: Sequence[RequestState]) -> list[Result]:
            return [Result(self._data(state, params), [state]) for state in states]

        all_queries = [*queries] * (len(documents) if len(queries) == 1 else 1)
        return Job(_each(request, all_queries, documents), results)

    def _similarities(
        self, queries: Sequence[str], documents: Sequence[str], params: PoolingParams, like: Request
    ) -> Job:
        """An embedding model scores by the cosine, with its prompts for queries and documents."""
        params, requests = replace(params, task="embed", use_activation=True), []
        for texts, names, cap in (
            (queries, ["query"], params.max_tokens_per_query),
            (documents, _DOCUMENT_PROMPTS, params.max_tokens_per_doc),
        ):
            own = replace(params, prompt_name=next(filter(self.pooler.prompts.get, names), None))
            inputs = [replace(like, prompt=text) for text in texts]
            requests += _each(partial(self._request, params=own, cap=cap), inputs)

        def results(states: Sequence[RequestState]) -> list[Result]:
            vectors, count = [self._data(state, params) for state in states], len(queries)
            pairs = [(i % count, count + i) for i in range(len(documents))]
            return [
                Result((vectors[q] * vectors[d]).sum(keepdims=True), [states[q], states[d]])
                for q, d in pairs
            ]

        return Job(requests, results)

    def _request(self, given: Request, params: PoolingParams, cap: int | None = None) -> Request:
        prompt, limit = given.prompt, self._texts.limit(params)
        if params.instruction:
            raise InvalidRequest("Only a reranker's template takes an instruction.", "instruction")
        if isinstance(prompt, str) and not given.images:
            prefix, special = self._prefix(params), given.add_special_tokens is not False
            encoded = self._texts.encode([prefix + prompt], params, special, [cap])
            return self._encoded(encoded, given, params, self._unpooled(prefix, special))
        if params.prompt_name:
            raise InvalidRequest("prompt_name applies only to plain text.", "prompt_name")
        if isinstance(prompt, Chat) or given.images:  # As for generation, so a cut keeps its end.
            cut = replace(_NO_TOKENS, truncate_prompt_tokens=limit)
            return replace(given, params=cut, pooling=PoolingRequest(self._method(params)))
        ids = token_ids(prompt)
        if limit is not None:
            ids = ids[-limit:] if params.truncation_side == "left" else ids[:limit]
        return self._encoded(Encoded(ids), given, params)

    def _encoded(
        self, encoded: Encoded, like: Request, params: PoolingParams, skip: int = 0
    ) -> Request:
        if len(encoded.ids) > self._context:
            raise self._texts.too_long(f"{len(encoded.ids)} tokens")
        if self._limit:  # At once, since one long query goes into every pair.
            self._limit.add(len(encoded.ids), "prompt")
        pooling = PoolingRequest(self._method(params), skip, encoded.second_segment)
        return replace(like, prompt=encoded.ids, params=_NO_TOKENS, pooling=pooling)

    def _prefix(self, params: PoolingParams) -> str:
        name, prompts = params.prompt_name or self.pooler.default_prompt, self.pooler.prompts
        if name is not None and name not in prompts:
            known = ", ".join(prompts) or "none, so write any prefix into the text"
            raise InvalidRequest(
                f"prompt_name must be one of this model's prompts: {known}.", "prompt_name"
            )
        return "" if name is None else prompts[name]

    def _unpooled(self, prefix: str, special: bool) -> int:
        """How many of a text's first tokens belong to a prefix that is not to be pooled."""
        if self.pooler.pools_prompt or not prefix:
            return 0
        ids = self._texts.encode([prefix], PoolingParams(), special, [None]).ids
        return len(ids) - bool(ids and ids[-1] in self._tokenizer.special_ids)

    def _method(self, params: PoolingParams) -> Method:
        """Also checks that the model can do what is asked."""
        pooler, task = self.pooler, self._task(params)
        tasks = [pooler.kind] * (pooler.method != "all") + [f"token_{pooler.kind}"]
        if task not in tasks:
            raise InvalidRequest(
                f"This model cannot {task}. Its tasks are {' and '.join(tasks)}.", "model"
            )
        if params.dimensions and (pooler.kind != "embed" or params.dimensions > pooler.width):
            most = f"at most {pooler.width}" if pooler.kind == "embed" else "only for embeddings"
            raise InvalidRequest(f"dimensions is {most} here.", "dimensions")
        return "all" if task.startswith("token_") else pooler.method

    def _task(self, params: PoolingParams) -> Task:
        if params.task or self.pooler.method != "all":
            return params.task or self.pooler.kind
        return "token_embed" if self.pooler.kind == "embed" else "token_classify"

    def _data(self, state: RequestState, params: PoolingParams) -> np.ndarray:
        pooler, pooling = self.pooler, state.submit.pooling
        assert pooling
        check_cancelled()
        values = np.full((pooling.vectors, pooler.width), np.nan)
        if state.pooled:
            values[:] = np.frombuffer(state.pooled, np.float32).reshape(values.shape)
        if pooling.method == "all" and pooler.step_token is not None:
            values = values[np.equal(state.prompt_token_ids, pooler.step_token)]
        activate = pooler.activate if params.use_activation is None else params.use_activation
        values = _finished(values[:, : params.dimensions], pooler.finish, activate)
        return (values if pooling.method == "all" else values[0]).astype(np.float32)


def _finished(values: np.ndarray, finish: Finish, activate: bool) -> np.ndarray:
    if finish == "margin":
        values = values[:, 1:] - values[:, :1]
    if not activate:
        return values
    if finish == "normalize":
        return np.asarray(values / np.sqrt(np.square(values).sum(1, keepdims=True)).clip(1e-12))
    if finish == "softmax":
        weights = np.exp(values - values.max(1, keepdims=True))
        return np.asarray(weights / weights.sum(1, keepdims=True))
    return np.asarray(1 / (1 + np.exp(-values.clip(-700))))


def _each(make: Callable[..., Request], *columns: Sequence[object]) -> list[Request]:
    """A request from each row of `columns`. An error says which, if there are several."""
    requests = []
    for index, row in enumerate(zip(*columns, strict=True)):
        check_cancelled()
        try:
            requests.append(make(*row))
        except InvalidRequest as error:
            if len(columns[0]) == 1 or error.param != "prompt":
                raise
            raise type(error)(f"Input {index}: {error}", error.param) from None
    return requests
