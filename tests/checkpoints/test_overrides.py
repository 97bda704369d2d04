"""An override gives the model that a config.json edited to the same end gives in transformers."""

import pytest

from surefoot import LLM, SamplingParams
from surefoot.checkpoints import open_checkpoint
from surefoot.models import load_model
from tests.models.helpers import TOKENS, copy, distance, load, model_logprobs, transformers_logprobs

LINEAR, YARN = {"rope_type": "linear", "factor": 2.0}, {"rope_type": "yarn", "factor": 4.0}
THETA = {"rope_theta": 500.0}
STORED = {
    "old": THETA | {"rope_scaling": LINEAR},
    "new": {"rope_parameters": LINEAR | THETA},
}


@pytest.mark.parametrize("stored", STORED)
@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({"rope_scaling": YARN}, YARN | THETA),
        ({"rope_scaling": {"type": "yarn", "factor": 4.0}}, YARN | THETA),
        ({"rope_parameters": YARN}, YARN | THETA),
        ({"rope_parameters": YARN | {"rope_theta": 90.0}}, YARN | {"rope_theta": 90.0}),
        ({"rope_parameters": {"factor": 8.0}}, LINEAR | THETA | {"factor": 8.0}),
        ({"rope_scaling": None}, THETA | {"rope_type": "default"}),
        ({"rope_theta": 90.0}, LINEAR | {"rope_theta": 90.0}),
    ],
)
def test_rope_in_either_spelling(tmp_path, tiny_llama, stored, overrides, expected):
    folder = copy(tiny_llama, tmp_path / "stored", drop=["rope_parameters"], **STORED[stored])
    edited = copy(tiny_llama, tmp_path / "edited", rope_parameters=expected)
    checkpoint = open_checkpoint(folder, overrides=overrides)
    model = load_model(checkpoint, load(folder)[0], max_model_len=len(TOKENS))
    assert distance(model_logprobs(model), transformers_logprobs(edited)) < 1e-3


@pytest.mark.parametrize(
    "overrides", [{"sliding_window": 8}, {"text_config": {"sliding_window": 8}}]
)
def test_overrides_reach_a_nested_language_model(tmp_path, tiny_llama, overrides):
    folder = copy(tiny_llama, tmp_path, text_config={"sliding_window": 4, "head_dim": 16})
    checkpoint = open_checkpoint(folder, overrides=overrides)
    assert checkpoint.text_config == {"sliding_window": 8, "head_dim": 16}


def test_the_front_and_the_engine_both_see_them(tiny_llama):
    greedy = SamplingParams(temperature=0, max_tokens=None)
    prompt = {"prompt_token_ids": TOKENS[:8]}
    with LLM(tiny_llama, hf_overrides={"max_position_embeddings": 12}) as llm:
        tokens = llm.generate([prompt], greedy, use_tqdm=False)[0].outputs[0].token_ids
    assert len(tokens) == 4
    with LLM(tiny_llama, hf_overrides={"eos_token_id": tokens[0]}) as llm:
        assert llm.generate([prompt], greedy, use_tqdm=False)[0].outputs[0].token_ids == tokens[:1]
