"""Images on this backend: close to the CPU's kernels, and the same bits in chunks and trees."""

import pytest

from surefoot import LLM, SamplingParams
from tests import tiny_vision
from tests.backends.cuda.support import ON_GPU
from tests.frontend.helpers import essence

SIZES = {"max_model_len": 64, "max_num_seqs": 2, "max_total_tokens": 128, "threads": 1}
THOROUGH = ("qwen3_vl", "gemma3", "smolvlm")
TREES = {"speculative_policy": "fixed", "num_speculative_tokens": 2, "max_num_batched_tokens": 8}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "chunked"),
    [("qwen3_vl", False), *(pytest.param(f, True, marks=pytest.mark.thorough) for f in THOROUGH)],
)
def test_an_image_gives_the_logprobs_of_the_cpu(family, chunked):
    prompt = {"prompt": f"A{tiny_vision.placeholder(family)} A"}
    prompt["multi_modal_data"] = {"image": tiny_vision.picture(0, 24, 16)}
    params = SamplingParams(temperature=0, max_tokens=3, logprobs=0)

    def answer(device, **settings):
        settings = SIZES | {"device": device, "enforce_eager": not ON_GPU} | settings
        with LLM(tiny_vision.shared(family), **settings) as llm:
            return llm.generate(prompt, params, use_tqdm=False)[0]

    plain = {"speculation": False, "max_num_batched_tokens": 64}
    ours, theirs = answer("cuda", **plain), answer("cpu", **plain)
    assert ours.outputs[0].token_ids == theirs.outputs[0].token_ids
    expected = pytest.approx(theirs.outputs[0].cumulative_logprob, abs=5e-3)
    assert ours.outputs[0].cumulative_logprob == expected
    if chunked:
        assert essence(answer("cuda", **TREES)) == essence(ours)
