"""The slots that hold recurrent layers' states, and the prefix cache that lives in them."""

from collections import Counter, OrderedDict
from dataclasses import dataclass, field
from typing import Any

from surefoot.core.batch import PAGE_SIZE, ZERO_STATE
from surefoot.core.sequence import Seq, page_hash

# A chat's next prompt often differs from this one in its last few tokens, which open the reply:
# templates drop the earlier reasoning. So the prompt's snapshot is taken this far before its end.
PROMPT_MARGIN = 16
SNAPSHOT_INTERVAL = 2048  # In a long prompt. A state takes about as much memory as this much KV.


@dataclass(slots=True)
class _Owned:
    slot: int  # The sequence's own, which each pass overwrites.
    source: int  # What the next pass reads: a snapshot or `ZERO_STATE` at first, and then `slot`.
    position: int  # How many tokens the state covers, once the planned pass has run.
    wanted: set[int]  # Positions at which to take a snapshot.
    written: bool = False  # Whether `slot` holds the state at `position`.
    snapshots: list[tuple[bytes, int]] = field(default_factory=list)  # Of the planned pass.


class StateCache:
    """A state cannot be rewound, so a sequence can resume only where a snapshot was taken.

    Snapshots are taken near a prompt's end, where prompts were seen to fork, and at intervals.
    When a sequence stops running, its own state becomes one. They are evicted least recently used
    first. Where they are taken changes only speed.
    """

    def __init__(self, size: int, caching: bool) -> None:
        self.size = size
        self._caching = caching
        self._free = list(reversed(range(size)))
        self._owned: dict[int, _Owned] = {}  # By sequence id.
        self._snapshots: OrderedDict[bytes, int] = OrderedDict()  # Least recently used first.
        self._per_page: Counter[bytes] = Counter()  # How many snapshots, by their keys' page hash.
        self._readers: Counter[int] = Counter()  # Of snapshots that a first pass has yet to read.

    @property
    def held(self) -> int:
        return self.size - len(self._free) - len(self._snapshots) + len(self._readers)

    def position(self, seq: Seq) -> int | None:
        """How many tokens the sequence's own state covers, if it has one."""
        return owned.position if (owned := self._owned.get(seq.id)) else None

    def slot(self, seq: Seq) -> int:
        return self._owned[seq.id].slot

    def resumable(self, seq: Seq, limit: int) -> int:
        """The last position, up to `limit`, that has a snapshot. Zero needs none."""
        for first in range(limit - limit % PAGE_SIZE, -1, -PAGE_SIZE):
            if _key(seq, first) in self._per_page:
                for position in range(min(first + PAGE_SIZE - 1, limit), first - 1, -1):
                    if _key(seq, position) in self._snapshots:
                        return position
        return 0

    def fits(self, seq: Seq, position: int) -> bool:
        pins = position > 0 and self._snapshots[_key(seq, position)] not in self._readers
        return self.held + pins < self.size

    def start(self, seq: Seq, position: int) -> None:
        """It must fit."""
        source = ZERO_STATE
        if position:
            self._snapshots.move_to_end(key := _key(seq, position))
            self._readers[source := self._snapshots[key]] += 1
        slot = self._allocate()
        assert slot is not None
        self._owned[seq.id] = _Owned(slot, source, position, {seq.prompt_length - PROMPT_MARGIN})

    def snapshot_at(self, seq: Seq, position: int) -> None:
        """Another prompt forks from this sequence there."""
        self._owned[seq.id].wanted.add(position)

    def plan(self, seq: Seq, count: int) -> tuple[int, list[tuple[int, int]]]:
        """`Span.state` and `Span.saves` for its next rows. `advance` or `discard` must follow."""
        owned = self._owned[seq.id]
        if not count:
            return owned.source, []
        start, end = owned.position, owned.position + count
        saves = []
        if self._caching and (count > 1 or start < seq.prompt_length):
            regular = range(end - end % SNAPSHOT_INTERVAL, start, -SNAPSHOT_INTERVAL)
            for position in sorted({*regular, *(p for p in owned.wanted if start < p <= end)}):
                # The last token may be a placeholder, which has no key.
                if seq.tokens[position - 1] < 0 or (key := _key(seq, position)) in self._snapshots:
                    continue
                if (slot := self._allocate()) is not None:
                    owned.snapshots.append((key, slot))
                    saves.append((position - start, slot))
        owned.position, owned.written = end, True
        return owned.source, [*saves, (count, owned.slot)]

    def advance(self, seq: Seq, position: int) -> None:
        """The planned pass has been launched, or accepted drafts have been replayed."""
        owned = self._owned[seq.id]
        owned.position = position
        self._stop_reading(owned)
        while owned.snapshots:
            self._publish(*owned.snapshots.pop(0))

    def release(self, seq: Seq) -> None:
        owned = self._owned.get(seq.id)
        # With two steps in flight, the last row may have had a token that the sequence never got.
        if owned and owned.written and self._caching and owned.position <= len(seq.tokens):
            self._publish(_key(seq, owned.position), self._disown(seq))
        else:
            self.discard(seq)

    def discard(self, seq: Seq) -> None:
        """Like `release`, after a pass that failed and may have left its states half written."""
        if seq.id in self._owned:
            self._free.append(self._disown(seq))

    def flush(self) -> None:
        while (slot := self._evict()) is not None:
            self._free.append(slot)

    def _disown(self, seq: Seq) -> int:
        owned = self._owned.pop(seq.id)
        self._stop_reading(owned)
        self._free += [slot for _, slot in owned.snapshots]
        return owned.slot

    def _stop_reading(self, owned: _Owned) -> None:
        if owned.source not in (owned.slot, ZERO_STATE):
            _count_down(self._readers, owned.source)
        owned.source = owned.slot

    def _publish(self, key: bytes, slot: int) -> None:
        if key in self._snapshots:
            self._free.append(slot)
        else:
            self._snapshots[key] = slot
            self._per_page[page_hash(key)] += 1

    def _allocate(self) -> int | None:
        return self._free.pop() if self._free else self._evict()

    def _evict(self) -> int | None:
        for key, slot in self._snapshots.items():
            if slot not in self._readers:
                del self._snapshots[key]
                _count_down(self._per_page, page_hash(key))
                return slot
        return None


def _key(seq: Seq, position: int) -> bytes:
    return seq.page_key(position // PAGE_SIZE, position)


def _count_down(counts: Counter[Any], key: object) -> None:
    counts[key] -= 1
    if not counts[key]:
        del counts[key]
