"""Real checkpoints, as sentence-transformers runs them: cut to their length, by the mean."""

import pytest
import torch
from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer

from surefoot import LLM
from tests.pooling.twins import TEXTS

pytestmark = pytest.mark.slow

DOCUMENTS = [*TEXTS, "", "Ünïcödé [SEP] 山羊\n\tGOATS  ", " ".join(TEXTS) * 12]


def in_transformers(kind, name, length, inputs):
    model, tokenizer = kind.from_pretrained(name), AutoTokenizer.from_pretrained(name)
    with torch.inference_mode():
        return [
            model(**tokenizer([each], truncation=True, max_length=length, return_tensors="pt"))[0][
                0
            ]
            for each in inputs
        ]


@pytest.mark.parametrize(
    ("name", "length"),
    [
        ("sentence-transformers/all-MiniLM-L6-v2", 256),
        pytest.param("intfloat/e5-small-v2", 512, marks=pytest.mark.thorough),
        pytest.param("sentence-transformers/all-mpnet-base-v2", 384, marks=pytest.mark.thorough),
    ],
)
def test_embedders(name, length):
    with LLM(name, device="cpu") as llm:
        outputs = llm.encode(DOCUMENTS, truncate_prompt_tokens=-1)
    means = [states.mean(0) for states in in_transformers(AutoModel, name, length, DOCUMENTS)]
    assert len(outputs[-1].prompt_token_ids) == length
    for output, mean in zip(outputs, means, strict=True):
        torch.testing.assert_close(output.outputs.data, mean / mean.norm(), atol=1e-5, rtol=0)


def test_a_cross_encoder():
    name, query = "cross-encoder/ms-marco-MiniLM-L6-v2", "Where did the goat live?"
    with LLM(name, device="cpu") as llm:
        scores = [o.outputs.score for o in llm.score(query, DOCUMENTS, truncate_prompt_tokens=-1)]
    pairs = [(query, document) for document in DOCUMENTS]
    logits = in_transformers(AutoModelForSequenceClassification, name, 512, pairs)
    assert scores == pytest.approx(torch.cat(logits).tolist(), abs=1e-4)
