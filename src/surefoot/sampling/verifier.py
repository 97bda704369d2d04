"""Turns a forward pass into tokens: the same ones, whatever was drafted."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress

from surefoot.core.batch import Span
from surefoot.core.draws import NOT_FINITE, Draw, Drawn
from surefoot.core.errors import SurefootError
from surefoot.core.messages import Update
from surefoot.sampling.rules import Rules
from surefoot.workers.worker import LOGIT_ROWS, Runner

_NOT_FINITE = "The model's logits are not finite. Its weights may be damaged, or overflow --dtype."
_NONE_ALLOWED = "No token satisfies all of the request's constraints at once."


class Walk:
    """One sequence's way down its tree. A plain decode is a tree of only a root.

    Node 0 is the root, the chain's last row. Node `i + 1` is branch `i`.
    """

    def __init__(self, rules: Rules, span: Span, first_row: int) -> None:
        self.rules = rules
        self.span = span
        self.first_row = first_row  # Of the span, in the pass.
        self.root_logits = 0  # The root's row of the logits. The other nodes follow it.
        self.update = Update(rules.seq.id, drafted=len(span.branches))
        self.accepted_slots: list[int] = []
        self._node = 0
        # By the parent's slot and the token. The root has no scratch slot.
        self._children = {
            (branch.slots[-2] if len(branch.slots) > 1 else None, branch.token): node
            for node, branch in enumerate(span.branches, 1)
        }

    @property
    def node_rows(self) -> range:
        root = self.first_row + len(self.span.tokens) - 1
        return range(root, root + 1 + len(self.span.branches))

    @property
    def row(self) -> int:
        """The row of the logits that it has reached."""
        return self.root_logits + self._node

    @property
    def outputs(self) -> int:
        """How many of its rows went through the output layer."""
        return len(self.update.prompt_scores) + (len(self.node_rows) if self.update.tokens else 0)

    def begin(self) -> bool:
        """Whether there is a token to draw."""
        if self.update.finish or len(self.span.tokens) < self.rules.seq.pending:
            return False
        return not self._ended()

    def ask(self) -> Draw | None:
        try:
            return self.rules.draw(self.row, self.update.tokens)
        except SurefootError as error:
            self.fail(str(error), invalid=True)
            return None

    def ask_all(self) -> Iterator[Draw]:
        """A question for each node whose rules have one."""
        paths: dict[int | None, list[int]] = {None: []}
        for branch in self.span.branches:
            parent = branch.slots[-2] if len(branch.slots) > 1 else None
            paths[branch.slots[-1]] = [*paths[parent], branch.token]
        for node, path in enumerate(paths.values()):
            with suppress(SurefootError):
                yield self.rules.draw(self.root_logits + node, path)

    def take(self, drawn: Drawn) -> bool:
        """Emit a token. Returns whether a draft had guessed it, so that the walk goes on."""
        if drawn.token < 0:
            finite = drawn.token != NOT_FINITE
            self.fail(_NONE_ALLOWED if finite else _NOT_FINITE, invalid=finite)
            return False
        self.update.tokens.append(drawn.token)
        if drawn.score:
            self.update.scores.append(drawn.score)
        slot = self.accepted_slots[-1] if self.accepted_slots else None
        if self._ended() or (slot, drawn.token) not in self._children:
            return False
        self._node = self._children[slot, drawn.token]
        self.accepted_slots.append(self.span.branches[self._node - 1].slots[-1])
        self.update.accepted += 1
        return True

    def fail(self, message: str, invalid: bool = False) -> None:
        self.update.finish, self.update.error, self.update.invalid = "error", message, invalid

    def _ended(self) -> bool:
        try:
            self.update.finish = self.rules.finish(self.update.tokens)
        except SurefootError as error:
            self.fail(str(error), invalid=True)
        return self.update.finish is not None


def verify(target: Runner, walks: list[Walk], study: Callable[[list[Walk]], None]) -> None:
    """Fill in each walk's update from the target's last pass. Sequences are left as they are.

    `study` is called with each group of walks while the target still has their logits.
    """
    for walk in walks:
        _score_prompt(target, walk)
    ready = [walk for walk in walks if walk.begin()]
    for group in _groups(ready, math.inf if target.draws_ahead else LOGIT_ROWS):
        rows: list[int] = []
        for walk in group:
            walk.root_logits = len(rows)
            rows += walk.node_rows
        target.project(rows)
        _descend(target, _descend_ahead(target, group) if target.draws_ahead else group)
        study(group)


def _descend(target: Runner, walks: list[Walk]) -> None:
    """Walk in lockstep. Only rows that are reached are drawn from, so only their errors count."""
    while asked := [(walk, draw) for walk in walks if (draw := walk.ask())]:
        answers = target.draw([draw for _, draw in asked])
        walks = [walk for (walk, _), drawn in zip(asked, answers, strict=True) if walk.take(drawn)]


def _descend_ahead(target: Runner, walks: list[Walk]) -> list[Walk]:
    """Draw from every row at once. Returns the walks that reach a row without a question."""
    draws = [draw for walk in walks for draw in walk.ask_all()]
    answers = dict(zip((draw.row for draw in draws), target.draw(draws), strict=True))
    stuck = []
    for walk in walks:
        while walk.row in answers:
            if not walk.take(answers[walk.row]):
                break
        else:
            stuck.append(walk)
    return stuck


def _groups(walks: list[Walk], most_rows: float) -> Iterator[list[Walk]]:
    group: list[Walk] = []
    rows = 0
    for walk in walks:
        if group and rows + len(walk.node_rows) > most_rows:
            yield group
            group, rows = [], 0
        group.append(walk)
        rows += len(walk.node_rows)
    if group:
        yield group


def _score_prompt(target: Runner, walk: Walk) -> None:
    seq, span = walk.rules.seq, walk.span
    report = seq.submit.prompt_logprobs
    if report is None:
        return
    # The token at a position is scored by the row before it.
    end = min(span.start + len(span.tokens) + 1, seq.submit.prompt_length)
    for start in range(seq.unscored, end, LOGIT_ROWS):
        tokens = seq.tokens[start : min(start + LOGIT_ROWS, end)].tolist()
        row = walk.first_row + start - 1 - span.start
        target.project(range(row, row + len(tokens)))
        for score in target.score(range(len(tokens)), tokens, report):
            if score is None:
                return walk.fail(_NOT_FINITE)
            walk.update.prompt_scores.append(score)
