"""What the prefix cache gives to models with recurrent layers or windows, over the fake worker."""

from collections import Counter

import pytest

from surefoot.core.batch import PAGE_SIZE
from surefoot.core.draws import Sampling
from tests.engine.fake import expected, fake_engine, run, submit, text

RECURRENT = {"recurrent": ["target"]}
WINDOW = {"window": 40, "window_pages": 40}
LAYERS = pytest.mark.parametrize("layers", [RECURRENT, WINDOW, RECURRENT | WINDOW])
ROOMY = {"max_model_len": 2048, "max_total_tokens": 8192}
TREES = {"speculative_model": "draft", "speculative_policy": "fixed"}
MODES = pytest.mark.parametrize(
    "mode",
    [
        {"speculation": False},
        {"speculation": False, "steps_in_flight": 2},
        pytest.param(TREES, marks=pytest.mark.slow),
    ],
)


def serve(engine, requests):
    """The answers' tokens, and how many prompt tokens came from the cache."""
    counts = Counter()
    answers = run(engine, requests, counts)
    assert answers == list(map(expected, requests))
    return [answer.tokens for answer in answers], counts["cache_hits"]


@LAYERS
@MODES
@pytest.mark.parametrize("drops_reasoning", [False, True])
def test_a_chat_of_ten_turns_comes_from_the_cache(layers, mode, drops_reasoning):
    engine, _ = fake_engine(layers, **ROOMY, **mode)
    opens_thought = [1, 2]
    history, seen, hits = text(100), 0, 0
    for turn in range(10):
        seen += len(history) if turn else 0
        history += text(30, seed=turn + 1)
        [reply], cached = serve(engine, [submit(turn, history + opens_thought, max_tokens=40)])
        history += [5, *reply[25:]] if drops_reasoning else opens_thought + reply
        hits += cached
    assert hits >= (0.9 if drops_reasoning else 0.99) * seen


@LAYERS
@MODES
@pytest.mark.parametrize("at_once", [False, True])
def test_a_shared_system_prompt_comes_from_the_cache(layers, mode, at_once):
    engine, _ = fake_engine(layers, **ROOMY, **mode)
    system = text(700)
    requests = [submit(i, system + text(40, seed=i + 1), max_tokens=4) for i in range(20)]
    batches = [requests] if at_once else [[request] for request in requests]

    hits = sum(serve(engine, batch)[1] for batch in batches)
    assert hits >= 0.9 * len(system) * (len(requests) - 1)


@LAYERS
def test_samples_read_their_prompt_once(layers):
    engine, worker = fake_engine(layers, **ROOMY, speculation=False)
    prompt = text(300)
    serve(engine, [submit(i, prompt, 1, request=0, sampling=Sampling(seed=i)) for i in range(8)])
    assert worker.target.counts["rows"] <= len(prompt) + 7 * 2 * PAGE_SIZE


def test_a_window_gives_back_the_pages_behind_it():
    """Four sequences of ten pages each run at once, on twelve pages for the windowed layers."""
    engine, _ = fake_engine({"window": 40, "window_pages": 12}, **ROOMY, speculation=False)
    requests, counts = [submit(i, text(20, seed=i), 300) for i in range(4)], Counter()

    assert run(engine, requests, counts) == list(map(expected, requests))
    assert counts["preemptions"] == 0 and counts["steps"] == 300


def test_a_recurrent_draft_is_accepted_as_often_as_any_other():
    def accepted(recurrent):
        engine, _ = fake_engine({"recurrent": recurrent}, **TREES, lookup=False)
        counts = Counter()
        for seq_id in range(3):  # The later ones resume from the cache.
            run(engine, [submit(seq_id, text(100) + text(30, seed=seq_id + 1), 40)], counts)
        return counts["accepted"]

    assert accepted(["draft"]) == accepted(["target", "draft"]) == accepted([]) > 30
