"""The routes, over HTTP, with the engine in a process of its own."""

import asyncio
import base64
import os
import signal

import jsonschema
import numpy as np
import pytest
from openai import AsyncOpenAI

from surefoot import LLM, AsyncEngineArgs, AsyncLLMEngine, ConfigError, PoolingParams
from tests.frontend.helpers import until
from tests.pooling.twins import CONTEXT, TEXTS, twin
from tests.server.helpers import SHORT, in_process

pytestmark = pytest.mark.slow

OPTIONS = {"device": "cpu", "threads": 1, "max_total_tokens": 512, "max_num_batched_tokens": 64}
LONG = " ".join(TEXTS) * 50


def served(folder):
    args = AsyncEngineArgs(model=str(folder), **OPTIONS)
    with AsyncLLMEngine(args) as engine, LLM(folder, **OPTIONS) as llm:
        yield engine, llm


@pytest.fixture(scope="module")
def embedder():
    yield from served(twin("BertModel"))


@pytest.fixture(scope="module")
def reranker():
    yield from served(twin("BertForSequenceClassification", num_labels=1))


def post(model, path, status=200, options=(), /, **body):
    """A reply must also match /openapi.json."""

    async def main():
        async with in_process(model[0]._engine, **dict(options)) as http:
            return await http.post(path, json=body), (await http.get("/openapi.json")).json()

    response, document = asyncio.run(main())
    assert response.status_code == status, response.text
    if status != 200:
        return response.text
    content = document["paths"][path]["post"]["responses"]["200"]["content"]
    schema = {"components": document["components"]} | content["application/json"]["schema"]
    jsonschema.Draft202012Validator(schema).validate(response.json())
    return response.json()


def vectors(reply):
    return [entry["embedding"] for entry in reply["data"]]


def test_openais_client_gets_the_bits_of_llm(embedder):
    outputs = embedder[1].embed(TEXTS)
    expected, ids = [o.outputs.embedding for o in outputs], [o.prompt_token_ids for o in outputs]

    async def main():
        http = in_process(embedder[0]._engine)
        async with AsyncOpenAI(base_url="http://test/v1", api_key="-", http_client=http) as client:
            assert (await http.get("/health_generate")).status_code == 200
            create = client.embeddings.create
            return [
                await create(model="default", input=TEXTS),  # In base64.
                await create(model="default", input=ids, encoding_format="float"),
            ]

    for reply in asyncio.run(main()):
        assert [entry.embedding for entry in reply.data] == expected
        assert reply.usage.prompt_tokens == sum(map(len, ids))
    form = {"encoding_format": "base64", "embed_dtype": "float16", "endianness": "big"}
    (short,) = vectors(post(embedder, "/v1/embeddings", input=TEXTS[0], dimensions=4, **form))
    start = np.array(expected[0][:4])
    assert np.frombuffer(base64.b64decode(short), ">f2") == pytest.approx(
        start / np.linalg.norm(start), abs=1e-3
    )
    (rows,) = post(embedder, "/pooling", input=TEXTS[0], task="token_embed")["data"]
    assert len(rows["data"]) == len(ids[0]) and rows["data"][0] == expected[0]


def test_a_long_text_is_refused_or_cut_on_the_side_that_is_asked(embedder):
    assert "truncate_prompt_tokens" in post(embedder, "/v1/embeddings", 400, input=LONG)
    ids = embedder[1].get_tokenizer().encode(LONG)
    for side, kept in (("right", ids[1 : CONTEXT - 1]), ("left", ids[1 - CONTEXT : -1])):
        cut = post(
            embedder, "/v1/embeddings", input=LONG, truncate_prompt_tokens=-1, truncation_side=side
        )
        assert vectors(cut) == vectors(post(embedder, "/v1/embeddings", input=[0, *kept, 2]))


def test_ids_of_another_tokenizer_are_decoded_or_refused(embedder, tmp_path):
    pieces, file = [b"The", b" sky is", b" blue."], tmp_path / "words.tiktoken"
    file.write_text(
        "".join(f"{base64.b64encode(p).decode()} {i}\n" for i, p in enumerate(pieces, 7))
    )
    options = {"tiktoken_file": str(file)}

    decoded = post(embedder, "/v1/embeddings", 200, options, input=[[7, 8, 9]])
    assert vectors(decoded) == vectors(post(embedder, "/v1/embeddings", input=TEXTS[0]))
    assert "id 10" in post(embedder, "/v1/embeddings", 400, options, input=[7, 10])
    assert "LangChain" in post(embedder, "/v1/embeddings", 400, input=[[7, 8, 9]])
    post(embedder, "/v1/embeddings", input=[[7, 8, 9]], add_special_tokens=False)
    file.write_text("<html>")
    with pytest.raises(ConfigError, match="not a vocabulary of tiktoken"):
        post(embedder, "/v1/embeddings", 200, options, input="a")


@pytest.mark.parametrize(
    ("path", "body", "message"),
    [
        ("/v1/embeddings", {}, "either `input` or `messages`"),
        ("/v1/embeddings", {"input": []}, "1 to 2048"),
        ("/v1/embeddings", {"input": [[]]}, "empty"),
        ("/v1/embeddings", {"input": [0, 400]}, "out of vocabulary"),
        ("/v1/embeddings", {"input": [0, 2**30 + 5]}, "out of vocabulary"),
        ("/v1/embeddings", {"input": "a", "dimensions": 65}, "at most 64"),
        ("/v1/embeddings", {"input": "a", "truncate_prompt_tokens": 2}, "adds 2 of its own"),
        ("/v1/embeddings", {"messages": [{"role": "user", "content": "a"}]}, "no chat template"),
        ("/classify", {"input": "a"}, "cannot classify"),
        ("/score", {"queries": "a"}, "`documents` once"),
        ("/v2/rerank", {"query": "a", "documents": []}, "1 to 2048"),
        *((path, body, "cannot generate") for path, body in SHORT.items()),
    ],
)
def test_bad_requests_are_told_why(embedder, path, body, message):
    assert message in post(embedder, path, 400, **body)


def test_scores_rankings_and_classes(reranker):
    llm = reranker[1]
    scores = [output.outputs.score for output in llm.score("The sky?", TEXTS)]
    for sides in (("text_1", "text_2"), ("queries", "documents")):
        reply = post(reranker, "/score", **dict(zip(sides, ("The sky?", TEXTS), strict=True)))
        assert [entry["score"] for entry in reply["data"]] == scores

    documents = [*TEXTS[:3], *({"text": text} for text in TEXTS[3:])]
    ranked = post(reranker, "/v2/rerank", query="The sky?", documents=documents, top_n=3)["results"]
    best = sorted(zip(scores, TEXTS, range(5), strict=True), reverse=True)[:3]
    assert [(r["relevance_score"], r["document"]["text"], r["index"]) for r in ranked] == best
    capped = post(reranker, "/v1/rerank", query="a", documents=[LONG], max_tokens_per_doc=4096)
    assert capped["usage"]["total_tokens"] == CONTEXT

    (entry,) = post(reranker, "/classify", input=TEXTS[0])["data"]
    assert (entry["label"], entry["probs"]) == ("LABEL_0", llm.classify(TEXTS[0])[0].outputs.probs)


def test_texts_in_flight_get_the_same_bits_after_the_engine_is_killed(embedder):
    engine, llm = embedder
    expected = [output.outputs.data.tolist() for output in llm.encode(TEXTS)]

    async def embed(text):
        async for output in engine.encode(text, PoolingParams(), "id"):
            return output.outputs.data.tolist()

    async def main():
        pid = engine._engine.pid
        os.kill(pid, signal.SIGSTOP)
        tasks = asyncio.gather(*map(embed, TEXTS))
        await until(lambda: engine._engine.num_requests == len(TEXTS))
        os.kill(pid, signal.SIGKILL)
        return await tasks

    assert asyncio.run(main()) == expected
    assert engine._engine.stats().restarts == 1


def test_the_fingerprint_follows_new_weights():
    for model in served(twin("BertModel")):
        before = post(model, "/v1/embeddings", input=TEXTS[0])
        model[0]._engine.controller.update_weights_from_disk(twin("BertModel", layer_norm_eps=0.1))
        after = post(model, "/v1/embeddings", input=TEXTS[0])
        assert vectors(after) != vectors(before)
        assert after["system_fingerprint"] != before["system_fingerprint"]
