"""What the front knows of one replica, and the commands that it has yet to send there."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

from msgspec.structs import replace

from surefoot.core.images import Image
from surefoot.core.messages import Abort, Command, Constraints, EngineInfo, Release, Submit
from surefoot.frontend.replicas.prefixes import Prefixes
from surefoot.frontend.requests.group import RequestGroup
from surefoot.frontend.requests.sample import Sample
from surefoot.frontend.requests.state import RequestState
from surefoot.frontend.requests.stats import Stats

_NEAR_END = 16  # A sequence with at most this many tokens left may end within a few quick steps.
_UNREAD_PER_SEQUENCE = 256  # This many prompt tokens that wait to be read weigh as one sequence.


class State(Enum):
    STARTING = auto()
    SERVING = auto()
    STALLED = auto()  # It makes no progress. It gets no sequences until it does, or is replaced.
    DORMANT = auto()  # It died asleep, and is not replaced before the engine is woken.
    FAILED = auto()  # It could not be started again. That is retried while any other replica runs.


@dataclass
class _Shared:
    """What the engine keeps for a group's sequences, so that it is sent only once."""

    # Maps `Constraints.id` to the id under which it was sent. Oldest first.
    constraints: dict[int, int] = field(default_factory=dict)
    images: set[str] = field(default_factory=set)  # The keys of those whose pixels it has.

    def without_sent_pixels(self, images: Sequence[Image]) -> list[Image]:
        unsent = []
        for image in images:
            unsent.append(replace(image, pixels=b"") if image.key in self.images else image)
            self.images.add(image.key)
        return unsent

    def unless_sent(self, constraints: Constraints, most: int) -> Constraints | int:
        """The engine keeps each until another comes with the same id. So they are sent under at
        most `most` ids, which are reused: 2,048 prompts may each have a grammar of their own.
        """
        sent = self.constraints
        if constraints.id in sent:
            return sent[constraints.id]
        id = sent[constraints.id] = sent.pop(next(iter(sent))) if len(sent) == most else len(sent)
        return replace(constraints, id=id)


class Replica:
    """It outlives its engines."""

    def __init__(self, index: int) -> None:
        self.index = index
        self.state = State.STARTING
        self.stats = Stats()
        self.prefixes = Prefixes()
        self.max_num_seqs = 0
        # By sequence id. A sample has no link to its request, since a cycle would keep whole
        # answers alive until a full garbage collection.
        self.sequences: dict[int, tuple[RequestState, Sample]] = {}
        self.commands: list[Command] = []
        self.last_step_at = 0.0
        self.unread: dict[int, int] = {}  # By id, until its first token: what a sequence must read.
        self._unread_tokens = 0
        self._shared: defaultdict[int, _Shared] = defaultdict(_Shared)  # By the group's id.

    @property
    def load(self) -> int:
        """In sequences."""
        return len(self.sequences) + self._unread_tokens // _UNREAD_PER_SEQUENCE

    def all_in_mid_answer(self) -> bool:
        """Whether every sequence has its first token, and is not near its `max_tokens`."""
        return bool(self.sequences) and all(
            0 < len(sample.tokens) < request.submit.max_tokens - _NEAR_END
            for request, sample in self.sequences.values()
        )

    def start(self, info: EngineInfo) -> None:
        """A new engine is ready, and holds nothing."""
        self.state, self.commands, self.max_num_seqs = State.SERVING, [], info.config.max_num_seqs
        self.prefixes = Prefixes(info.pages if info.config.enable_prefix_caching else 0)
        self._shared.clear()

    def submit(self, submit: Submit, group: RequestGroup) -> None:
        if submit.images:
            images = self._shared[group.id].without_sent_pixels(submit.images)
            submit = replace(submit, images=images)
        if isinstance(constraints := submit.constraints, Constraints):
            constraints = self._shared[group.id].unless_sent(constraints, group.max_constraints)
            submit = replace(submit, constraints=constraints)
        self.commands.append(submit)

    def abort(self, id: int) -> None:
        if self.commands and isinstance(last := self.commands[-1], Abort):
            last.ids.append(id)
        else:
            self.commands.append(Abort([id]))

    def release(self, group: RequestGroup) -> None:
        if self._shared.pop(group.id, None):
            self.commands.append(Release([group.id]))

    def add_unread(self, id: int, tokens: int) -> None:
        self.unread[id] = tokens
        self._unread_tokens += tokens

    def drop_unread(self, id: int) -> None:
        self._unread_tokens -= self.unread.pop(id, 0)
