"""The two ways to feed a tree. Either may be stale, wrong or raise: only speed depends on it."""

from abc import ABC, abstractmethod
from typing import Protocol

from surefoot.core.draws import Ranking
from surefoot.core.sequence import Seq
from surefoot.speculation.calibration import Offer
from surefoot.speculation.control.costs import Work
from surefoot.speculation.tree import Node, Tree


class Proposer(ABC):
    """Cheap enough to be asked about every node, as the tree grows."""

    wanted_candidates = 0  # How many of the target's best tokens per row it wants to study.

    @abstractmethod
    def offer(self, node: Node) -> list[Offer]:
        """What may follow the node."""

    def study(self, node: Node, ranking: Ranking) -> None:  # noqa: B027
        """See what the target made of a node that was given a row."""

    def forget(self, seq: Seq) -> None:  # noqa: B027
        """The sequence has ended."""

    def flush(self) -> None:  # noqa: B027
        """Drop all that outlasts a sequence."""


class Drafter(Protocol):
    """Runs a model, so it is asked about many nodes at once, and only when that should pay."""

    reach: int  # How many tokens one pass guesses after a node. Each takes a row.

    def backlog(self, seq: Seq) -> int | None:
        """How many of the sequence's tokens it has yet to read. None if it cannot draft for it."""

    def catch_up_work(self, backlog: int, length: int) -> Work:
        """Of working off a result of `backlog`, in a sequence of this length."""

    def prepare(self, behind: list[Seq]) -> Work:
        """Begin a step, and work off some of these sequences' backlog in at most one pass."""

    def can_expand(self, node: Node) -> bool:
        """Whether the next pass can take this node."""

    def expand(self, nodes: list[Node]) -> dict[Node, list[Offer]]:
        """What may follow each node, in one pass. It may leave nodes out.

        Each node's parent comes before it, or was expanded earlier in the step.
        """

    def learn(self, tree: Tree, tokens: list[int]) -> None:
        """These tokens really followed the tree's root."""

    def forget(self, seq: Seq) -> None:
        """The sequence has ended."""

    def flush(self) -> None:
        """Drop all that outlasts a sequence."""
