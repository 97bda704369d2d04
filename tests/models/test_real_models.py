"""Published checkpoints, fetched by name, against transformers."""

import functools

import pytest
import torch
from tokenizers import Tokenizer

from surefoot.checkpoints import open_checkpoint
from tests.models.helpers import (
    distance,
    load_on,
    logprobs,
    model_logprobs,
    on_ranks,
    transformers_logprobs,
)

pytestmark = pytest.mark.slow

MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2")
TEXT = (
    "The mountain goat is not a true goat, but it climbs better than any. Its hooves have a hard "
    "rim and a soft pad, which grip ledges a few centimetres wide. In 1911, a surveyor wrote:\n\n"
    '"We watched one for 3 hours, and it never slipped."\n\n'
    "def climb(height):\n    return height + 1"
)


@functools.cache
def oracle(name):
    """The tokens, their logprobs in float32, and the folder of the model."""
    checkpoint = open_checkpoint(name)
    folder = checkpoint.tokenizer_folder()
    checkpoint.weight_files()
    tokens = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(TEXT).ids
    return tokens, transformers_logprobs(folder, tokens), folder


@pytest.mark.parametrize("name", MODELS)
def test_float32_matches_transformers(name):
    tokens, expected, _ = oracle(name)
    assert distance(logprobs(name, "cpu", tokens), expected) < 1e-3


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("ibm-granite/granite-3.1-1b-a400m-instruct", marks=pytest.mark.thorough),
        pytest.param("HuggingFaceTB/SmolLM3-3B", marks=pytest.mark.thorough),
    ],
)
def test_larger_models_match_transformers(name):
    tokens, expected, _ = oracle(name)
    assert distance(logprobs(name, "cpu", tokens), expected) < 1e-3


def test_pythia_errs_about_as_much_as_transformers():
    """Its activations are so large that no float32 pass comes within 1e-3 of the exact result."""
    tokens, theirs, folder = oracle(name := "EleutherAI/pythia-70m")
    exact = transformers_logprobs(folder, tokens, torch.float64)
    assert distance(logprobs(name, "cpu", tokens), exact) < 2 * distance(theirs, exact)


def test_three_kv_heads_on_two_ranks_match_transformers():
    tokens, expected, _ = oracle(MODELS[0])

    def work(backend, group):
        model = load_on(backend, MODELS[0], group=group)
        assert model.weight_bytes < 0.55 * 4 * 134.5e6
        return model_logprobs(model, tokens)

    assert distance(on_ranks(2, work)[0], expected) < 1e-3


@pytest.mark.parametrize("name", MODELS)
def test_bfloat16_errs_no_more_than_transformers(name):
    tokens, expected, folder = oracle(name)
    tokens, expected = tokens[:24], expected[:24]  # Without AVX-512, torch is very slow at it.
    ours = logprobs(name, "cpu", tokens, precision="bfloat16")
    theirs = transformers_logprobs(folder, tokens, torch.bfloat16)
    assert (ours - expected).abs().mean() <= (theirs - expected).abs().mean()
