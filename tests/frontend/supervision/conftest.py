import pytest

from surefoot import SamplingParams, StructuredOutputsParams
from surefoot.frontend.requests.inputs import Request
from tests.frontend.helpers import essence

SETTINGS = [
    {"temperature": 0, "logprobs": 2, "repetition_penalty": 1.3},
    {"n": 3, "logprobs": 0, "prompt_logprobs": 1, "frequency_penalty": 0.5},
    {"best_of": 2, "min_tokens": 100, "stop": "the"},
    {"structured_outputs": StructuredOutputsParams(regex="[a-z ]{400}")},
    {"top_p": 0.8, "bad_words": ["sky"]},
]
REQUESTS = [
    Request("The sky is blue", SamplingParams(seed=i, max_tokens=300, ignore_eos=True, **settings))
    for i, settings in enumerate(SETTINGS)
]


@pytest.fixture(scope="session")
def undisturbed(llm):
    outputs = llm.generate([r.prompt for r in REQUESTS], [r.params for r in REQUESTS])
    return list(map(essence, outputs))
