"""Chats of several turns, routed to real schedulers and caches over a fake model."""

from random import Random

import pytest

from surefoot import SamplingParams
from surefoot.frontend.requests.dispatcher import Dispatcher
from surefoot.frontend.requests.group import RequestGroup
from surefoot.frontend.requests.inputs import Request
from surefoot.frontend.requests.stats import total
from tests.engine.fake import VOCAB, fake_engine
from tests.frontend.helpers import processor

CHATS, TURNS, CONTEXT = 32, 4, 2048


def hit_rate(replicas, pool, at_once, system):
    """`at_once` chats wait for an answer at any time. Whose turn comes next is drawn."""
    random, checks = Random(0), processor(context=CONTEXT)
    settings = {"max_total_tokens": pool // replicas, "max_model_len": CONTEXT}
    dispatcher = Dispatcher(replicas)
    engines = {each: fake_engine(speculation=False, **settings)[0] for each in dispatcher.replicas}
    for replica, engine in engines.items():
        dispatcher.join(replica, engine.info)

    def words(count):
        return random.choices(range(3, VOCAB), k=count)

    histories = dict.fromkeys(range(CHATS), words(system))
    turns, waiting = [*histories] * TURNS, {}
    while turns or waiting:
        while len(waiting) < at_once and (idle := [chat for chat in turns if chat not in waiting]):
            turns.remove(chat := random.choice(idle))
            params = SamplingParams(max_tokens=random.randint(8, 60), ignore_eos=True, seed=0)
            request = Request(histories[chat] + words(random.randint(8, 60)), params)
            [waiting[chat]] = states = checks.process([request], 0)
            dispatcher.admit(RequestGroup(states, engine.info))
        for replica, engine in engines.items():
            for command in dispatcher.take_commands(replica):
                engine.handle(command)
            if engine.busy:
                dispatcher.apply(replica, engine.step())
        for chat in [chat for chat, request in waiting.items() if not request.unfinished]:
            request = waiting.pop(chat)
            histories[chat] = request.prompt_token_ids + request.samples[0].tokens
    stats = total(list(map(dispatcher.stats, dispatcher.replicas)))
    return stats.cache_hits / stats.cache_queries


@pytest.mark.parametrize(
    ("pool", "at_once", "system"),
    [(32768, 32, 0), (8192, 32, 0), (32768, 16, 300), (8192, 2, 300)],
)
def test_four_replicas_hit_within_five_points_of_one_engine_with_their_pool(pool, at_once, system):
    alone = hit_rate(1, pool, at_once, system)
    assert alone > 0.5
    assert hit_rate(4, pool, at_once, system) > alone - 0.05
