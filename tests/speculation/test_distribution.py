"""With speculation on, sampled text follows the distribution that transformers computes."""

from collections import Counter
from itertools import product

import pytest
import torch
from msgspec.structs import replace

from surefoot.core.config import EngineConfig
from surefoot.core.draws import Sampling
from surefoot.core.messages import Vocabulary
from surefoot.engine.engine import Engine
from surefoot.workers.runner import LocalRunner
from tests import tiny
from tests.engine.fake import run, submit

PROMPT, TOKENS, LENGTH = [40, 50, 60], [70, 80, 90], 3
TEMPERATURE, SAMPLES = 2.5, 2000
CRITICAL = 61.7  # Chi-squared with 26 degrees of freedom exceeds this once in 10,000 times.


@pytest.fixture(scope="module")
def chances(tiny_llama):
    from transformers import AutoModelForCausalLM

    texts = torch.tensor(list(product(range(len(TOKENS)), repeat=LENGTH)))
    ids = torch.cat([torch.tensor(PROMPT).expand(len(texts), -1), torch.tensor(TOKENS)[texts]], 1)
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(tiny_llama)(ids).logits
    steps = (logits[:, -LENGTH - 1 : -1, TOKENS] / TEMPERATURE).softmax(-1)
    totals = steps.gather(2, texts[..., None]).prod(1).flatten().tolist()
    return dict(zip(product(TOKENS, repeat=LENGTH), totals, strict=True))


def chi_squared(target, draft, chances):
    config = EngineConfig(
        model=str(target), speculative_model=str(draft), speculative_policy="fixed", threads=1
    )
    engine = Engine(replace(config, speculative_eagle_topk=1))
    engine.handle(Vocabulary(tiny.VOCAB_SIZE, []))
    samplings = [Sampling(temperature=TEMPERATURE, seed=i) for i in range(SAMPLES)]
    requests = [
        submit(i, PROMPT, LENGTH, sampling=sampling, allowed_token_ids=TOKENS)
        for i, sampling in enumerate(samplings)
    ]
    counts = Counter()
    seen = Counter(tuple(answer.tokens) for answer in run(engine, requests, counts))
    engine.close()
    assert SAMPLES / 4 < counts["accepted"] < counts["drafted"]
    return sum((seen[text] - SAMPLES * p) ** 2 / (SAMPLES * p) for text, p in chances.items())


def test_samples_follow_the_target(tiny_llama, tiny_draft, chances):
    assert chi_squared(tiny_llama, tiny_draft, chances) < CRITICAL


@pytest.mark.parametrize("fault", ["favours a token", "reuses its noise"])
def test_a_biased_sampler_is_caught(fault, tiny_llama, tiny_draft, chances, monkeypatch):
    def bias(draw):
        if fault == "reuses its noise":
            return replace(draw, position=draw.position // 2 * 2)
        return replace(draw, sampling=replace(draw.sampling, logit_bias={70: 0.25 * TEMPERATURE}))

    honest = LocalRunner.draw
    monkeypatch.setattr(LocalRunner, "draw", lambda self, draws: honest(self, [*map(bias, draws)]))
    assert chi_squared(tiny_llama, tiny_draft, chances) > CRITICAL
