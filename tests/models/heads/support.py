"""Serves requests with a head, and shows what the head computed on the way."""

from collections import Counter
from contextlib import closing, contextmanager
from typing import NamedTuple
from unittest import TestCase, mock

from surefoot.backends.cpu.backend import CpuBackend
from surefoot.backends.reference import ReferenceBackend
from surefoot.core.config import EngineConfig
from surefoot.core.messages import Vocabulary
from surefoot.engine.engine import Engine
from surefoot.speculation.proposers.draft_block import DraftBlock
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
    """Without a `head`, the target's own MTP head drafts, if it has one."""
    config = EngineConfig(
        model=str(target), speculative_model=head and str(head), **SETTINGS | settings
    )
    engine = Engine(config)
    engine.handle(Vocabulary(tiny.VOCAB_SIZE, []))
    return engine


@contextmanager
def ranked_logits():
    """Collects each row of logits that a backend is asked to rank, in order."""
    rows = []

    def spy(backend):
        def watch(self, logits, draws, count, rank=backend.rank):
            rows.extend(logits[draw.row].clone() for draw in draws)
            return rank(self, logits, draws, count)

        return mock.patch.object(backend, "rank", watch)

    with spy(CpuBackend), spy(ReferenceBackend):
        yield rows


def serve(target, head, *rounds, **settings):
    """Each round is a list of requests. Only the last one is reported."""
    expand, rank = DraftHead.expand, DraftBlock._rank

    def watch(drafter, nodes):
        with ranked_logits() as rows:
            expanded = expand(drafter, nodes)
        for node, row in zip(expanded, rows, strict=True):
            logits[tuple(node.tree.seq.tokens), node.path] = row
        return expanded

    def watch_block(drafter, draws):
        """Of a path, only its length and perhaps its last token matter."""
        with ranked_logits() as rows:
            rank(drafter, draws)
        for (tree, depth, token), row in zip(draws, rows, strict=True):
            logits[tuple(tree.seq.tokens), (token or 0,) * depth] = row

    with (
        closing(start(target, head, **settings)) as engine,
        mock.patch.object(DraftHead, "expand", watch),
        mock.patch.object(DraftBlock, "_rank", watch_block),
        # A failure is only logged.
        TestCase().assertNoLogs("surefoot.speculation.speculator", "WARNING"),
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
