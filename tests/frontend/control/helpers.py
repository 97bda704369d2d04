import functools

from safetensors.torch import load_file

from surefoot import LLM, SamplingParams
from tests import tiny
from tests.frontend.helpers import SMALL, essence

PROMPT = "The sky is blue, and the grass is green. " * 3  # It fills a page.
PARAMS = SamplingParams(seed=0, max_tokens=12, ignore_eos=True, logprobs=1)


def answer(llm):
    return essence(llm.generate(PROMPT, PARAMS, use_tqdm=False)[0])


@functools.cache
def fresh(model, **settings):
    """The answer of an engine that was started on these weights."""
    with LLM(model, **SMALL | settings) as llm:
        return answer(llm)


def tensors_of(folder):
    return load_file(folder / "model.safetensors")


def trained(folder):
    return tiny.shared_draft(folder, noise=0.3)
