"""One sequence's guesses for one step."""

from collections.abc import Iterable
from dataclasses import dataclass

from surefoot.core.batch import Branch
from surefoot.core.config import EngineConfig
from surefoot.sampling.rules import Rules
from surefoot.speculation.calibration import Calibrator, Offer

CONTEXT = 16  # How many of the tokens that lead to a node are at hand as text.


@dataclass(frozen=True)
class Limits:
    depth: int
    branching: int
    drafts: int  # Nodes other than the root.

    @classmethod
    def of(cls, config: EngineConfig) -> "Limits":
        depth, nodes = config.num_speculative_tokens, config.speculative_num_draft_tokens
        return cls(
            depth=32 if depth is None else depth,
            branching=config.speculative_eagle_topk or 10,
            drafts=(nodes or 64) - 1,
        )


def as_text(tokens: Iterable[int]) -> str:
    """One character per token, so that searching and slicing run at native speed."""
    return "".join(map(chr, tokens))


class Tree:
    def __init__(self, rules: Rules, calibrator: Calibrator, limits: Limits) -> None:
        self.rules = rules
        self.seq = rules.seq
        self.calibrator = calibrator
        self.limits = limits
        # The deepest row yields a token too, so no row lies past the sequence's last position.
        self.max_depth = min(limits.depth, self.seq.remaining - 1)
        self.length = len(self.seq.tokens)  # The sequence grows before the tree is studied.
        self.context = as_text(self.seq.tokens[-CONTEXT:])
        # By the path of each node that the drafter has expanded: its candidates' shares.
        self.shares: dict[tuple[int, ...], dict[int, float]] = {}


class Node:
    """A path that may follow a sequence. The root's path is empty."""

    __slots__ = (
        "candidates",
        "children",
        "context",
        "drafted",
        "offers",
        "path",
        "path_chance",
        "tree",
    )

    def __init__(self, tree: Tree, path: tuple[int, ...] = (), context: str = "") -> None:
        self.tree = tree
        self.path = path
        self.context = context or tree.context
        self.path_chance = 1.0  # The chance that the verifier gets here.
        self.offers: list[Offer] = []
        self.candidates: list[tuple[float, int]] = []  # Chances and tokens, best first.
        self.children: dict[int, Node] = {}
        self.drafted = False  # Whether the drafter has been asked what follows.

    @property
    def token(self) -> int:
        """The last of its path. A root's is the sequence's last."""
        return ord(self.context[-1])

    @property
    def is_leaf(self) -> bool:
        return len(self.path) >= self.tree.max_depth

    def add(self, offers: list[Offer]) -> None:
        tree = self.tree
        self.offers += offers
        size = tree.rules.vocab_size
        chances = tree.calibrator.chances(self.offers)
        self.candidates = sorted(
            [(chance, token) for token, chance in chances if 0 <= token < size and 0 < chance < 1],
            reverse=True,
        )[: tree.limits.branching]

    def add_child(self, token: int) -> "Node":
        context = self.context[1 - CONTEXT :] + chr(token)
        child = self.children[token] = Node(self.tree, (*self.path, token), context)
        return child

    def learn(self, tokens: list[int]) -> None:
        """Judge the offers along what really followed, whether or not they were given rows."""
        node: Node | None = self
        for token in tokens:
            if node is None:
                return
            self.tree.calibrator.learn(node.offers, token)
            node = node.children.get(token)


class Scratch:
    """Hands out one model's scratch slots for one step.

    Parents must come before children. That holds for a root too, if it is to be a branch.
    """

    def __init__(self, slots: range) -> None:
        self._free = list(reversed(slots))
        self._taken: dict[tuple[Tree, tuple[int, ...]], tuple[int, ...]] = {}

    def fits(self, node: Node) -> bool:
        return bool(self._free) and (
            len(node.path) <= 1 or (node.tree, node.path[:-1]) in self._taken
        )

    def branch(self, node: Node) -> Branch:
        slots = (*self._taken.get((node.tree, node.path[:-1]), ()), self._free.pop())
        self._taken[node.tree, node.path] = slots
        return Branch(node.token, slots)
