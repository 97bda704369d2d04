"""The host's work in a plain step, counted and not timed. `scripts/bench_host.py` times it."""

import sys

import pytest

from surefoot.core.config import EngineConfig
from surefoot.core.draws import Sampling
from surefoot.core.messages import Vocabulary
from surefoot.engine.engine import Engine
from tests import tiny
from tests.engine.fake import submit


def python_calls(action):
    calls = 0

    def count(frame, event, argument):
        nonlocal calls
        calls += event == "call"

    sys.setprofile(count)
    try:
        action()
    finally:
        sys.setprofile(None)
    return calls


def calls_of_a_step(model, streams, **settings):
    """The median over steps in which no sequence starts, ends or fills a page."""
    sizes = {"max_num_seqs": streams, "max_num_batched_tokens": 2 * streams, "threads": 1}
    sizes["max_total_tokens"] = 64 * streams
    engine = Engine(EngineConfig(model=str(model), max_model_len=32, **sizes, **settings))
    engine.handle(Vocabulary(tiny.VOCAB_SIZE, []))
    for i in range(streams):
        engine.handle(submit(i, [i], 30, sampling=Sampling(temperature=1.5, top_p=0.9, seed=i)))
    calls = sorted(python_calls(engine.step) for _ in range(25))
    assert engine.load().running == streams
    engine.close()
    return calls[len(calls) // 2]


@pytest.mark.parametrize("steps_in_flight", [1, 2])
def test_a_plain_step_makes_no_python_call_per_stream(tiny_llama, steps_in_flight):
    settings = {"speculation": False, "steps_in_flight": steps_in_flight}
    one, many = (calls_of_a_step(tiny_llama, streams, **settings) for streams in (1, 256))
    assert one < 100
    assert many < one + 40, "only the second group of logits may add a few"
