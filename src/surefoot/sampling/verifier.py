"""Turns a forward pass into tokens: the same ones, whatever was drafted."""

import math
from collections.abc import Callable, Container
from dataclasses import dataclass, field

from surefoot.core.batch import Batch, Span, Step
from surefoot.core.draws import Draw, Drawn, PendingDraws, Score
from surefoot.core.messages import Update
from surefoot.core.sequence import Seq
from surefoot.sampling.rules import Rules
from surefoot.sampling.walk import Walk
from surefoot.workers.worker import LOGIT_ROWS, Runner

_NO_DRAFTS = Span((), 0, ())
_NO_SCORES: list[Score] = []  # Shared by many updates, which only read it.


@dataclass(slots=True)
class _Group:
    """Sequences whose logits are computed together."""

    rows: list[int] = field(default_factory=list)  # The rows of the pass that get logits.
    # Most sequences have no drafts and the same rules at every position. A step has hundreds of
    # those, so they get no `Walk` until they end. Each comes with its row of the logits.
    simple: list[tuple[Rules, int]] = field(default_factory=list)
    walks: list[Walk] = field(default_factory=list)
    # The first draw of each of `simple`, then of each of `walks`, and then any draws at drafts.
    draws: list[Draw] = field(default_factory=list)
    pending: PendingDraws | None = None


class Verifier:
    """Serves one step. The engine calls `launch`, `sample`, `add_placeholders` if steps overlap,
    and `commit`, in that order.

    On a GPU the first two only queue work, unless there are trees to walk or prompts to score.
    They change no sequence, so a step that fails in them can be planned again.
    """

    def __init__(
        self,
        target: Runner,
        sequences: list[Rules],
        batch: Batch,
        speculating: Container[int],
        observe: Callable[[list[Walk]], None] | None,
        earlier_draws: int,
    ) -> None:
        """`batch` has a span for each of `sequences`. `observe` is shown the walks of those whose
        ids are in `speculating`, while the target still has their logits.
        """
        self.batch = batch
        self.pending_draws = 0  # Counted by `add_placeholders`.
        self._target = target
        self._speculates = bool(speculating)
        self._observe = observe
        self._earlier_draws = earlier_draws
        self._walks: list[Walk] = []
        self._scoring: list[tuple[Walk, int]] = []  # Each with its span's first row.
        self._groups = [group := _Group()]

        most_rows = math.inf if target.asynchronous else LOGIT_ROWS
        end = 0
        for rules, span in zip(sequences, batch, strict=True):
            seq, count, drafts = rules.seq, len(span.tokens), len(span.branches)
            first, end = end, end + count + drafts
            walk = None
            scores = seq.unscored < seq.prompt_length
            if scores or seq.id in speculating or not rules.simple:
                self._walks.append(walk := Walk(rules, span))
                if scores:
                    self._scoring.append((walk, first))
            if span.start + count < len(seq.tokens):
                continue  # A chunk in the middle of a prompt draws no token.
            if (row := len(group.rows)) and row + drafts >= most_rows:
                self._groups.append(group := _Group())
                row = 0
            if walk:
                walk.root_logits = row
                group.walks.append(walk)
                group.rows += range(first + count - 1, end)
            else:
                group.simple.append((rules, row))
                group.rows.append(end - 1)
        self.rows = end
        self.outputs = sum([len(group.rows) for group in self._groups])  # Rows that get logits.

    def launch(self) -> None:
        """Start the pass, with the first group's logits unless scoring needs their memory first."""
        outputs = [] if self._scoring else self._groups[0].rows
        self._target.launch(Step(self.batch, outputs, self._earlier_draws))

    def sample(self) -> None:
        """Start the draws. Their rules depend on the last token, so it must be known by now."""
        for walk, first_row in self._scoring:
            self._score_prompt(walk, first_row)
        for number, group in enumerate(self._groups):
            if group.rows and (number or self._scoring):
                self._target.project(group.rows)
            self._draw(group)
            if self._speculates:
                self._walk(group)
                assert self._observe
                self._observe(group.walks)

    def add_placeholders(self) -> list[Seq]:
        """End each sequence that may go on with a placeholder for its draw. Returns those."""
        extended = []
        for group in self._groups:
            drawing = [rules.seq for rules, _ in group.simple]
            drawing += [walk.rules.seq for walk in group.walks]
            for number, seq in enumerate(drawing, self.pending_draws):
                if len(seq.tokens) + 1 < seq.max_length:
                    seq.tokens.append(~number)
                    extended.append(seq)
            self.pending_draws += len(group.draws)
        return extended

    def commit(self) -> tuple[list[Update], list[Walk]]:
        """Wait for the draws, and extend the sequences.

        Returns their updates, and the walks, among them one for each sequence that ends.
        """
        updates = []
        for group in self._groups:
            if not self._speculates:
                self._walk(group)
            assert group.pending
            for (rules, _), drawn in zip(group.simple, group.pending.result(), strict=False):
                seq, token = rules.seq, drawn.token
                if seq.ended:
                    continue
                if token < 0 or token in rules.stops or len(seq.tokens) + 1 == seq.max_length:
                    self._walks.append(walk := Walk(rules, _NO_DRAFTS))
                    walk.take(drawn)
                else:
                    seq.tokens.append(token)
                    scores = [drawn.score] if drawn.score else _NO_SCORES
                    updates.append(
                        Update(seq.id, [token], seq.cached_tokens or 0, scores, _NO_SCORES)
                    )

        walks = [walk for walk in self._walks if not walk.rules.seq.ended]
        for walk in walks:
            seq, update = walk.rules.seq, walk.update
            seq.tokens.extend(update.tokens)
            seq.unscored += len(update.prompt_scores)
            if update.tokens or update.prompt_scores or update.finish:
                updates.append(update)
        return updates, walks

    def _draw(self, group: _Group) -> None:
        """Leaves in the group only the sequences that draw. Some ended in the step before."""
        if self._earlier_draws:
            group.simple = [(rules, row) for rules, row in group.simple if not rules.seq.ended]
        group.draws = [
            Draw(row, len(rules.seq.tokens), *rules.draw_fields) for rules, row in group.simple
        ]
        walks, group.walks = group.walks, []
        for walk in walks:
            if not (walk.rules.seq.ended or walk.has_ended()) and (draw := walk.next_draw()):
                group.walks.append(walk)
                group.draws.append(draw)
        if self._target.asynchronous:  # One wait for all nodes beats a wait at each depth.
            group.draws += [draw for walk in group.walks for draw in walk.draft_draws()]
        group.pending = self._target.draw(group.draws)

    def _walk(self, group: _Group) -> None:
        """Walk down all trees in lockstep, drawing at the nodes that have not been drawn at yet."""
        assert group.pending
        if not group.walks:
            return
        first = len(group.simple)
        rows = [draw.row for draw in group.draws[first:]]
        drawn: dict[int, Drawn] = dict(zip(rows, group.pending.result()[first:], strict=True))
        walks = [walk for walk in group.walks if not walk.rules.seq.ended]
        while walks := [walk for walk in walks if walk.row in drawn and walk.take(drawn[walk.row])]:
            draws = [draw for w in walks if w.row not in drawn and (draw := w.next_draw())]
            if draws:
                answers = self._target.draw(draws).result()
                drawn.update(zip([draw.row for draw in draws], answers, strict=True))

    def _score_prompt(self, walk: Walk, first_row: int) -> None:
        seq, span, report = walk.rules.seq, walk.span, walk.rules.seq.submit.prompt_logprobs
        if report is None or seq.ended:
            return
        # The token at a position is scored by the row before it.
        end = min(span.start + len(span.tokens) + 1, seq.prompt_length)
        for start in range(seq.unscored, end, LOGIT_ROWS):
            tokens = seq.tokens[start : min(start + LOGIT_ROWS, end)].tolist()
            row = first_row + start - 1 - span.start
            self._target.project(range(row, row + len(tokens)))
            self.outputs += len(tokens)
            if not walk.take_prompt_scores(self._target.score(range(len(tokens)), tokens, report)):
                return
