"""`scripts/replay_speculation.py`, on answers that are made up."""

from random import Random

from scripts.replay_speculation import TIMED_ROWS, Answer, Times, serve
from surefoot.core.draws import Ranking


def test_a_replay_repeats_exactly_and_gains_only_from_a_draft_that_is_right():
    def seconds(draft_error, **settings):
        random, answers = Random(0), []
        for _ in range(4):
            prompt, tokens = random.sample(range(9999), 20), random.sample(range(9999), 50)
            target = [Ranking([token], [0.9]) for token in tokens]
            draft = [Ranking([token + draft_error], [0.9]) for token in tokens]
            answers.append(Answer(prompt, 0.0, tokens, target, draft))
        layers = [max(0.1, 0.02 * rows) for rows in TIMED_ROWS]
        times = [Times([t * size for t in layers], [0.0] * len(layers)) for size in (1, 0.05)]
        return serve(answers, times, streams=1, rounds=4, seed=0, **settings)

    plain, right, wrong = seconds(0, speculation=False), seconds(0), seconds(1)
    assert right == seconds(0) < plain / 2
    assert 0.95 < plain / wrong < 1.02
