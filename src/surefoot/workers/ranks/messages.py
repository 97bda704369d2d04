"""What rank 0 and a follower say to each other, in the order of a start."""

import os
from collections.abc import Sequence
from typing import Literal, Self

from msgspec import Struct

from surefoot.core.batch import Replay, Step
from surefoot.core.config import EngineConfig
from surefoot.core.messages import Refusal
from surefoot.core.orders import WorkerOrder
from surefoot.system.channel import Failure, Log
from surefoot.system.memory import machine_id
from surefoot.workers.ranks.layout import Seat
from surefoot.workers.sizing import CacheSizes, MemoryProfile

HEARTBEAT_SECONDS = 0.5

Role = Literal["target", "draft", "head"]


class Hello(Struct, tag=True, frozen=True):
    """A rank's first message. Ranks with the same machine and CPUs divide those among them."""

    machine: str
    cpus: frozenset[int]

    @classmethod
    def here(cls) -> Self:
        cpus = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else ()
        return cls(machine_id(), frozenset(cpus))


class Assignment(Struct, tag=True):
    config: EngineConfig  # With all that the bits depend on filled in.
    seat: Seat
    cores: tuple[int, int]  # Which share of its machine's cores the rank gets, and of how many.
    gpu: int


class BackendOpen(Struct, tag=True):
    """A follower's backend is open, so the rendezvous will not time out waiting for it."""

    fingerprint: str


class JoinGroup(Struct, tag=True):
    """Every backend is open: go to the rendezvous."""


class Joined(Struct, tag=True):
    """The rank no longer needs any rendezvous."""


class Taps(Struct, tag=True):
    """Rank 0's head has loaded, and reads the target's states at these."""

    taps: Sequence[int]


class Loaded(Struct, tag=True):
    profile: MemoryProfile


class Allocate(Struct, tag=True):
    sizes: CacheSizes


class Ready(Struct, tag=True):
    pass


# The commands. None has an answer: the collectives in them keep the ranks in step.


class CopySlots(Struct):
    sources: Sequence[int]
    targets: Sequence[int]
    windowed: bool


class Launch(Struct, tag=True):
    """A pass. A plain step needs no other command."""

    role: Role
    # What rank 0 did to the caches since the last pass that read them. A head reads the target's.
    updates: list[CopySlots | list[Replay]]
    step: Step  # Each span has only its new pages, as `page_tables.py` describes.
    extends: list[int]


class Project(Struct, tag=True):
    role: Role
    rows: Sequence[int]


# An order takes two phases, so that it changes all ranks or none. Rank 0 sends the order itself.


class Prepared(Struct, tag=True):
    error: Refusal | None = None


class Commit(Struct, tag=True):
    agreed: bool  # Whether every rank has prepared.


class Committed(Struct, tag=True):
    pass


class Heartbeat(Struct, tag=True):
    """Comes from a thread of its own, so also in the middle of a pass."""

    progress: int = 0  # As `Worker.progress`. Rank 0 has none while it awaits an earlier stage.


Command = Launch | Project
ToFollower = Assignment | JoinGroup | Taps | Allocate | Command | WorkerOrder | Commit
_Answer = Hello | BackendOpen | Joined | Loaded | Ready | Prepared | Committed
ToLeader = _Answer | Heartbeat | Log | Failure
