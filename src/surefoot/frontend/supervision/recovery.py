"""Recovery from a crash: which sequence caused it, and how to start the next engine."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from surefoot.core.batch import PAGE_SIZE
from surefoot.core.config import EngineConfig
from surefoot.core.messages import EngineInfo

CRASHES_BEFORE_ISOLATION = 2  # Then a suspect runs alone,
CRASHES_IN_ISOLATION = 2  # and after this many more it fails.
START_ATTEMPTS = 3  # For a restart. The first start has one.
STABLE_SECONDS = 60.0  # An engine that lasts this long ends a streak of crashes.
MAX_PAUSE_SECONDS = 15.0

S = TypeVar("S")
Progress = Sequence[tuple[int, int]]


class CrashNote(Struct, array_like=True):
    """Written before each forward pass, and read after a crash.

    Each list pairs sequence ids with how many of their tokens are computed by some point.
    """

    results: int = 0  # How many the engine had sent.
    attempted: Progress = ()  # By the end of the steps in flight.
    previous: Progress = ()  # The last note's `attempted`, which may still be in flight.
    completed: Progress = ()  # The note before that, whose steps have certainly ended.

    def record(self, attempted: Progress) -> None:
        self.completed, self.previous, self.attempted = self.previous, self.attempted, attempted


@dataclass
class _Suspect:
    position: int  # If the sequence gets past this, it was not the cause.
    crashes: int = 0
    crashes_alone: int = 0


class CrashTracker(Generic[S]):
    """Finds a sequence that crashes the engine, by running each suspect alone."""

    def __init__(self) -> None:
        # The sequences that were in a step that crashed, and have not got past that point since.
        self.suspects: dict[S, _Suspect] = {}

    def isolated(self) -> S | None:
        """The sequence that must now have the engine to itself, if any."""
        for sequence, suspect in self.suspects.items():
            if suspect.crashes >= CRASHES_BEFORE_ISOLATION:
                return sequence
        return None

    def clear(self, sequence: S) -> None:
        self.suspects.pop(sequence, None)

    def record_crash(self, in_engine: Mapping[int, S], note: CrashNote | None) -> S | None:
        """Returns the sequence that has now crashed the engine too often alone, if any.

        Without a note the crash came between forward passes, and any sequence may have caused it.
        """
        isolated = self.isolated()
        attempted = dict(note.attempted) if note else dict.fromkeys(in_engine, 0)
        for id, position in note.completed if note else ():
            suspect = self.suspects.get(in_engine[id]) if id in in_engine else None
            if suspect and 0 < suspect.position <= position:
                self.clear(in_engine[id])

        for id in filter(in_engine.__contains__, attempted):
            suspect = self.suspects.setdefault(in_engine[id], _Suspect(attempted[id]))
            suspect.position = max(suspect.position, attempted[id])
            suspect.crashes += 1
            alone = in_engine[id] == isolated and len(attempted) == 1
            if alone and suspect.crashes > CRASHES_BEFORE_ISOLATION:
                suspect.crashes_alone += 1
                if suspect.crashes_alone >= CRASHES_IN_ISOLATION:
                    return in_engine[id]
        return None


class Restarts:
    """Backs off and shrinks the engine: repeated crashes that no request explains suggest OOM."""

    def __init__(self) -> None:
        self._streak = 0

    def note_crash(self, uptime: float, explained: bool = False) -> None:
        self._streak = 0 if explained else 1 if uptime >= STABLE_SECONDS else self._streak + 1

    @property
    def _level(self) -> int:
        return min(max(self._streak - CRASHES_BEFORE_ISOLATION, 0), 16)

    def pause(self) -> float:
        return min(0.25 * (2.0**self._level - 1), MAX_PAUSE_SECONDS)

    def config(self, first: EngineInfo) -> EngineConfig:
        """Halves the step and the pool at each level, but always leaves room for one context."""
        if not self._level:
            return first.config
        rows = first.config.max_num_batched_tokens
        pages = max(first.pages >> self._level, -(-first.context_limit // PAGE_SIZE))
        return replace(
            first.config,
            max_num_batched_tokens=max(rows >> self._level, min(rows, 64)),
            max_total_tokens=pages * PAGE_SIZE,
        )
