"""What to make of a crash: which sequence is to blame, and how to start the next engine."""

from collections.abc import Iterable, Mapping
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


class CrashNote(Struct, array_like=True):
    """An engine's note before a step. Both lists pair sequence ids with tokens computed."""

    step: int  # How many results the engine had sent.
    attempted: list[tuple[int, int]]  # By the end of this step,
    completed: list[tuple[int, int]]  # and by the end of the one before.

    def note(self, attempted: Iterable[tuple[int, int]]) -> None:
        self.completed, self.attempted = self.attempted, list(attempted)


@dataclass
class _Record:
    position: int  # Getting past this clears the suspect.
    crashes: int = 0
    crashes_alone: int = 0


class CrashTracker(Generic[S]):
    """The sequences that were in a fatal step, and have not got past it since."""

    def __init__(self) -> None:
        self._records: dict[S, _Record] = {}

    def isolated(self) -> S | None:
        """The one that must now have the engine to itself, if any."""
        records = self._records.items()
        return next(
            (s for s, record in records if record.crashes >= CRASHES_BEFORE_ISOLATION), None
        )

    def clear(self, sequence: S) -> None:
        self._records.pop(sequence, None)

    def record_crash(self, in_engine: Mapping[int, S], evidence: CrashNote | None) -> S | None:
        """Notes a crash, and returns the sequence that it proves guilty, if any.

        Without evidence the crash came between forward passes, and any sequence may have caused it.
        """
        isolated = self.isolated()
        attempted = dict(evidence.attempted) if evidence else dict.fromkeys(in_engine, 0)
        for id, position in evidence.completed if evidence else ():
            record = self._records.get(in_engine[id]) if id in in_engine else None
            if record and 0 < record.position <= position:
                self.clear(in_engine[id])

        for id in filter(in_engine.__contains__, attempted):
            record = self._records.setdefault(in_engine[id], _Record(attempted[id]))
            record.position = max(record.position, attempted[id])
            record.crashes += 1
            alone = in_engine[id] is isolated and len(attempted) == 1
            if alone and record.crashes > CRASHES_BEFORE_ISOLATION:
                record.crashes_alone += 1
                if record.crashes_alone >= CRASHES_IN_ISOLATION:
                    return in_engine[id]
        return None


class Restarts:
    """Crashes that keep coming with nobody to blame suggest a lack of memory."""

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
