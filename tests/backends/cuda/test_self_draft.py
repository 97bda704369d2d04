import pytest

from surefoot import LLM, SamplingParams
from tests import combination
from tests.backends.cuda.support import PRECISIONS, opened
from tests.speculation.test_self_draft import check_rounding

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_rounded_matrix_is_close_to_its_source(precision):
    check_rounding(opened(precision))


@pytest.mark.parametrize(
    "model", ["llama", pytest.param("qwen3_5_moe", marks=pytest.mark.thorough)]
)
def test_a_model_drafts_for_itself(model):
    case = {"model": model, "drafter": "self", "lookup": "none", "tree": "chain"}
    settings = combination.engine_settings(case)
    params = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True)

    def served(**changes):
        with LLM(**settings | changes) as llm:
            return llm.generate("The sky is", params, use_tqdm=False)[0].outputs[0]

    output = served(device="cuda")
    assert output.token_ids == served(speculation=False).token_ids
    assert output.num_accepted > 0
