"""/score and /rerank: how well documents match a query."""

from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, ClassVar

from msgspec import Meta, Struct
from starlette.responses import Response

from surefoot.core.errors import InvalidRequest
from surefoot.frontend.pooling.job import Job, Jobs, Result
from surefoot.frontend.requests.inputs import Request
from surefoot.server.http.encoding import Json
from surefoot.server.http.routes import Route
from surefoot.server.pooling.common import PoolingBody, answer
from surefoot.server.service import Service, check_prompt_count

Texts = str | list[str] | None


class PairsBody(PoolingBody, kw_only=True):
    instruction: str | None = None
    max_tokens_per_query: int = 0  # Zero is no limit.
    max_tokens_per_doc: int = 0

    def spelling(self) -> Mapping[str, str]:
        return {"prompt": "documents"}

    def job(self, queries: Sequence[str], texts: Sequence[str]) -> Callable[[Jobs, Request], Job]:
        check_prompt_count(len(texts), "documents")
        params = self.params(
            instruction=self.instruction,
            max_tokens_per_query=self.max_tokens_per_query or None,
            max_tokens_per_doc=self.max_tokens_per_doc or None,
        )
        return lambda jobs, like: jobs.score(queries, texts, params, like)


class ScoreBody(PairsBody, kw_only=True):
    """vLLM has several names for each side."""

    queries: Texts = None
    text_1: Texts = None
    data_1: Texts = None
    documents: Texts = None
    items: Texts = None
    text_2: Texts = None
    data_2: Texts = None


class Document(Struct):
    text: str


class RerankBody(PairsBody, kw_only=True):
    refused: ClassVar[Mapping[str, str]] = {
        "rank_fields": "put all that is to be ranked into each document's text",
        "relevant_spans": "a document is scored as a whole",
        "max_chunks_per_doc": "set max_tokens_per_doc, which cuts each document",
    }

    query: str
    documents: list[str | Document]
    top_n: Annotated[int, Meta(ge=0)] = 0  # Zero is all.
    return_documents: bool = True


async def score(service: Service, body: ScoreBody) -> Response:
    """The score of each pair of texts, or of one query with each document."""
    queries = _side("queries", body.queries, body.text_1, body.data_1)
    documents = _side("documents", body.documents, body.items, body.text_2, body.data_2)

    def write(results: list[Result]) -> Json:
        scores = enumerate(result.data.item() for result in results)
        entries = [{"index": i, "object": "score", "score": score} for i, score in scores]
        return {"object": "list", "data": entries}

    return await answer(service, body, "score-", body.job(queries, documents), write)


async def rerank(service: Service, body: RerankBody) -> Response:
    """The documents in the order of their relevance to the query."""
    texts = [each if isinstance(each, str) else each.text for each in body.documents]

    def write(results: list[Result]) -> Json:
        scores = [result.data.item() for result in results]
        best = sorted(range(len(texts)), key=lambda i: -scores[i])[: body.top_n or None]
        entries: list[Json] = [{"index": i, "relevance_score": scores[i]} for i in best]
        for entry in entries if body.return_documents else ():
            entry["document"] = {"text": texts[entry["index"]]}
        return {"results": entries}

    return await answer(service, body, "rerank-", body.job([body.query], texts), write)


def _side(name: str, *spellings: Texts) -> list[str]:
    given = [each for each in spellings if each is not None]
    if len(given) != 1:
        raise InvalidRequest(f"Give `{name}` once: a text, or a list of texts.", name)
    return [given[0]] if isinstance(given[0], str) else given[0]


ROUTES = [
    Route(["POST"], ["/score", "/v1/score"], score, ScoreBody),
    Route(["POST"], ["/v1/rerank", "/v2/rerank", "/rerank"], rerank, RerankBody),
]
