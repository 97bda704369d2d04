"""Serves requests with a head, and shows what the head computed on the way."""

from collections import Counter
from contextlib import closing
from typing import NamedTuple
from unittest import TestCase, mock

from surefoot.core.config import EngineConfig
from surefoot.core.messages import Vocabulary
from surefoot.engine.engine import Engine
from surefoot.speculation.proposers.draft_head import DraftHead
from tests import tiny
from tests.engine.fake import run

SETTINGS = {
    "device": "cpu",
    "threads": 1,
    "max_total_tokens": 1024,
    "lookup": False,
    "speculative_policy": "fixed",
    "speculative_quantization": "none",
    "num_speculative_tokens": 3,
    "speculative_eagle_topk": 2,
    "speculative_num_draft_tokens": 12,
}


class Served(NamedTuple):
    answers: list
    counts: Counter
    logits: dict  # The head's, by the sequence's tokens and the drafted path.


def start(target, head, **settings):
    config = EngineConfig(model=str(target), speculative_model=str(head), **SETTINGS | settings)
    engine = Engine(config)
    engine.handle(Vocabulary(tiny.VOCAB_SIZE, []))
    return engine


def serve(target, head, *rounds, **settings):
    """Each round is a list of requests. Only the last one is reported."""
    ask = DraftHead._draw

    def watch(drafter, row, node):
        key = tuple(node.tree.seq.tokens), node.path
        logits[key] = drafter._runner._logits[row].to("cpu", copy=True)
        return ask(drafter, row, node)

    with (
        closing(start(target, head, **settings)) as engine,
        mock.patch.object(DraftHead, "_draw", watch),
        TestCase().assertNoLogs("surefoot.speculation", "WARNING"),  # A failure is only logged.
    ):
        for requests in rounds:
            counts, logits = Counter(), {}
            answers = run(engine, requests, counts)
    return Served(answers, counts, logits)


def worst_error(logits, oracle):
    """Over a spread of the nodes, which must reach every depth."""
    nodes = list(logits)
    errors = []
    for depth in range(3):
        own = [node for node in nodes if len(node[1]) == depth]
        assert own
        errors += [(logits[n] - oracle(*n)).abs().max() for n in own[:: 1 + len(own) // 6]]
    return float(max(errors))
