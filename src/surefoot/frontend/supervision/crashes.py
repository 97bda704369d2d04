"""Finds the sequence that crashes the engine, if there is one, so that it can fail alone."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from msgspec import Struct

CRASHES_BEFORE_ISOLATION = 2  # A sequence that was in this many fatal steps then runs alone.
CRASHES_IN_ISOLATION = 2  # It fails when it has crashed the engine this many times alone.

S = TypeVar("S")  # Whatever the caller knows a sequence by. Its id changes with each restart.
# Pairs of a sequence's id and how many of its tokens are computed once some step has ended.
Positions = Sequence[tuple[int, int]]


class CrashNote(Struct, array_like=True):
    """Says what the engine is about to compute. It is written before each forward pass."""

    results_sent: int = 0  # If the front has received more, the step ended and the note is stale.
    attempted: Positions = ()  # Of the steps in flight.
    previous: Positions = ()  # The last note's `attempted`, which may still be in flight.
    completed: Positions = ()  # The one before that. Its steps have ended, unless in `attempted`.

    def record(self, attempted: Positions) -> None:
        self.completed, self.previous, self.attempted = self.previous, self.attempted, attempted


@dataclass
class _Suspect:
    position: int = 0  # The furthest that it tried to reach in a fatal step. 0 if unknown.
    crashes: int = 0
    crashes_alone: int = 0


class CrashTracker(Generic[S]):
    """Every sequence in a fatal step is a suspect, until it gets past the place of the crash."""

    def __init__(self) -> None:
        self.suspects: dict[S, _Suspect] = {}

    def isolated(self) -> S | None:
        """The suspect that must now have an engine to itself, if any."""
        return next(filter(self.must_run_alone, self.suspects), None)

    def must_run_alone(self, sequence: S) -> bool:
        suspect = self.suspects.get(sequence)
        return suspect is not None and suspect.crashes >= CRASHES_BEFORE_ISOLATION

    def clear(self, sequence: S) -> None:
        """The sequence has generated a token or has ended, so it is no longer a suspect."""
        self.suspects.pop(sequence, None)

    def record_crash(self, in_engine: Mapping[int, S], note: CrashNote | None) -> S | None:
        """Returns the sequence that has now crashed the engine too often alone, if any.

        `in_engine` has the sequences that the engine held, by id. Without a note the crash came
        between forward passes, and all of them become suspects.
        """
        isolated = self.isolated()
        if note:
            self._clear_those_that_advanced(in_engine, [*{*note.completed} - {*note.attempted}])
        attempted = dict(note.attempted) if note else dict.fromkeys(in_engine, 0)
        for id, position in attempted.items():
            if (sequence := in_engine.get(id)) is None:  # The front has ended it since.
                continue
            suspect = self.suspects.setdefault(sequence, _Suspect())
            suspect.position = max(suspect.position, position)
            suspect.crashes += 1
            ran_alone = sequence == isolated and len(attempted) == 1
            if ran_alone and suspect.crashes > CRASHES_BEFORE_ISOLATION:
                suspect.crashes_alone += 1
                if suspect.crashes_alone >= CRASHES_IN_ISOLATION:
                    return sequence
        return None

    def _clear_those_that_advanced(self, in_engine: Mapping[int, S], completed: Positions) -> None:
        """A long prompt advances without generating tokens, so only the note shows that it has."""
        for id, position in completed:
            suspect = self.suspects.get(in_engine[id]) if id in in_engine else None
            if suspect and 0 < suspect.position <= position:
                self.clear(in_engine[id])
