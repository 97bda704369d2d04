"""One sequence's part of a step: follows its draft tree for as long as the drafts were right."""

from collections.abc import Iterator
from contextlib import suppress

from surefoot.core.batch import Span
from surefoot.core.draws import NOT_FINITE, Draw, Drawn, Score
from surefoot.core.errors import SurefootError
from surefoot.core.messages import Update
from surefoot.sampling.rules import Rules

_NOT_FINITE = "The model's logits are not finite. Its weights may be damaged, or overflow --dtype."
_NONE_ALLOWED = "No token satisfies all of the request's constraints at once."


class Walk:
    """Draws a token at the root, moves to the child that holds that token, and so on.

    Node 0 is the root: the row of the sequence's last token. Node `i + 1` is the span's branch `i`.
    A plain decode is a tree of only a root. The results gather in `update`.
    """

    def __init__(self, rules: Rules, span: Span, root_logits: int = 0) -> None:
        self.rules = rules
        self.span = span
        self.root_logits = root_logits  # The root's row of the logits. The other nodes follow it.
        seq = rules.seq
        self.update = Update(seq.id, [], seq.cached_tokens or 0, drafted=len(span.branches))
        self.accepted_slots: list[int] = []  # The scratch slots of the drafts that were right.
        self._node = 0
        # By the parent's scratch slot and the token. The root has no scratch slot.
        self._children = {
            (branch.slots[-2] if len(branch.slots) > 1 else None, branch.token): node
            for node, branch in enumerate(span.branches, 1)
        }

    @property
    def row(self) -> int:
        """The row of the logits that it has reached."""
        return self.root_logits + self._node

    def has_ended(self) -> bool:
        """Whether the sequence ends with the tokens so far. If so, the update says why."""
        if not self.update.finish:
            try:
                self.update.finish = self.rules.finish(self.update.tokens)
            except SurefootError as error:
                self._fail(str(error), invalid=True)
        return self.update.finish is not None

    def next_draw(self) -> Draw | None:
        """The draw at the node that it has reached. None if the sequence has failed instead."""
        try:
            return self.rules.draw(self.row, self.update.tokens)
        except SurefootError as error:
            self._fail(str(error), invalid=True)
            return None

    def draft_draws(self) -> Iterator[Draw]:
        """The draws at all nodes but the root. An error counts only once its node is reached."""
        paths: dict[int | None, list[int]] = {None: []}
        for row, branch in enumerate(self.span.branches, self.root_logits + 1):
            parent = branch.slots[-2] if len(branch.slots) > 1 else None
            path = paths[branch.slots[-1]] = [*paths[parent], branch.token]
            with suppress(SurefootError):
                yield self.rules.draw(row, path)

    def take(self, drawn: Drawn) -> bool:
        """Emit a token. Returns whether a draft had guessed it, so that the walk goes on."""
        if drawn.token < 0:
            finite = drawn.token != NOT_FINITE
            self._fail(_NONE_ALLOWED if finite else _NOT_FINITE, invalid=finite)
            return False
        self.update.tokens.append(drawn.token)
        if drawn.score:
            self.update.scores.append(drawn.score)
        slot = self.accepted_slots[-1] if self.accepted_slots else None
        if self.has_ended() or (slot, drawn.token) not in self._children:
            return False
        self._node = self._children[slot, drawn.token]
        self.accepted_slots.append(self.span.branches[self._node - 1].slots[-1])
        self.update.accepted += 1
        return True

    def take_prompt_scores(self, scores: list[Score | None]) -> bool:
        """Emit logprobs of prompt tokens. Returns False, and fails, if one is not finite."""
        for score in scores:
            if score is None:
                self._fail(_NOT_FINITE)
                return False
            self.update.prompt_scores.append(score)
        return True

    def _fail(self, message: str, invalid: bool = False) -> None:
        self.update.finish, self.update.error, self.update.invalid = "error", message, invalid
