"""Gives sequences the memory of every group of layers, and finds what is cached in all of them."""

from collections.abc import Iterable, Sequence
from functools import partial
from itertools import takewhile
from typing import NamedTuple, Protocol

from msgspec.structs import replace

from surefoot.core.batch import PAGE_SIZE, ZERO_STATE, Branch, Replay, Span
from surefoot.core.config import scratch_pages
from surefoot.core.messages import EngineInfo
from surefoot.core.sequence import Seq
from surefoot.engine.cache.paged import PagedGroup
from surefoot.engine.cache.pool import Pool
from surefoot.engine.cache.states import StateCache


class Device(Protocol):
    """The part of the target's `Runner` that changes its caches between passes."""

    recurrent: bool

    def copy_slots(
        self, sources: Sequence[int], targets: Sequence[int], windowed: bool = False
    ) -> None: ...

    def replay(self, replays: Sequence[Replay]) -> None: ...


class Hit(NamedTuple):
    limit: int  # The most tokens that may come from the cache.
    matched: int  # How many of them the layers with full attention have.
    position: int  # Where every group can resume.


class CacheManager:
    """`models/caches.py` describes the groups. A plain transformer has only the first."""

    def __init__(self, info: EngineInfo, device: Device) -> None:
        first = scratch_pages(info.config)
        self.caching = info.config.enable_prefix_caching
        self._device = device
        self.full = PagedGroup(Pool(info.pages, first), device.copy_slots)
        self._windowed = None
        if info.window_pages:
            copy_slots = partial(device.copy_slots, windowed=True)
            self._windowed = PagedGroup(Pool(info.window_pages, first), copy_slots, info.window)
        self._groups = [group for group in (self.full, self._windowed) if group]
        self.states = StateCache(info.states, self.caching) if device.recurrent else None
        self._computing: dict[bytes, Seq] = {}  # By page key: who is about to compute that page.

    @property
    def usage(self) -> float:
        """The share that running sequences hold, of the group that is fullest."""
        pools = [group.pool for group in self._groups]
        usage = max([pool.held / pool.size for pool in pools])
        return max(usage, self.states.held / self.states.size) if self.states else usage

    def find(self, seq: Seq) -> Hit:
        # The cache holds no logits, so a row must run if a token is drawn or scored after it.
        first_wanted = seq.unscored if seq.unscored < seq.prompt_length else len(seq.tokens)
        limit = first_wanted - 1 if self.caching else 0
        position = matched = self.full.cached_prefix(seq, limit)
        others = [group for group in (self._windowed, self.states) if group]
        while (
            lowest := min([g.resumable(seq, position) for g in others] or [position])
        ) < position:
            position = lowest
        return Hit(limit, matched, position)

    def awaits_prefix(self, seq: Seq, hit: Hit) -> bool:
        """Whether a running sequence is about to compute a page that this one would compute too."""
        for index in range(hit.position // PAGE_SIZE, hit.matched // PAGE_SIZE + 1):
            if seq.page_key(index, hit.limit) in self._computing:
                if self.states:
                    self._snapshot_fork(self.states, seq, index, hit.limit)
                return True
        return False

    def start(self, seq: Seq, hit: Hit, spare_pages: int) -> bool:
        """Resume it from the cache, if there is room for it and for `spare_pages` more."""
        states, position = self.states, hit.position
        if states and not states.fits(seq, position):
            return False
        if not all(group.fits(seq, position, spare_pages) for group in self._groups):
            return False
        for group in self._groups:
            group.start(seq, position)
        if states:
            states.start(seq, position)
            if hit.matched >= position + PAGE_SIZE:  # An earlier prompt forked from it there.
                states.snapshot_at(seq, hit.matched)
        seq.computed = position
        for key in self._uncomputed_keys(seq):
            self._computing.setdefault(key, seq)
        return True

    def short_of_pages(self, running: Iterable[Seq]) -> list[Seq]:
        """Those for which `make_ready` has something to do."""
        windowed = self._windowed is not None
        return [
            seq
            for seq in running
            if len(seq.pages) * PAGE_SIZE < len(seq.tokens)
            or (windowed and len(seq.window_pages) * PAGE_SIZE <= seq.computed)
            or seq.computed < seq.plain_from
        ]

    def make_ready(self, seq: Seq) -> bool:
        """Allocate pages so that its next row can run. False if they run out."""
        return all(group.make_ready(seq) for group in self._groups)

    def room_for(self, seq: Seq, rows: int) -> int:
        """Allocate pages for its next rows, preempting nobody. Returns how many have them."""
        return min([g.extend(seq, seq.computed + rows) for g in self._groups]) - seq.computed

    def chunk(self, seq: Seq, rows: int) -> int:
        """Like `room_for`, but it ends in no bidirectional range: after it, or else before it."""
        start = seq.computed
        _, wanted = seq.chunk_ends(start + rows)
        return seq.chunk_ends(start + self.room_for(seq, wanted - start))[0] - start

    def spans(self, chains: list[tuple[Seq, int]], drafts: dict[int, list[Branch]]) -> list[Span]:
        """The next `count` rows of each sequence. If any, `advance` or `abandon` must follow."""
        states, windowed = self.states, self._windowed is not None
        spans = [
            Span(
                seq.pages,
                seq.computed,
                seq.tokens[seq.computed : seq.computed + count],
                drafts.get(seq.id, ()),
                seq.window_pages if windowed else None,
                state,
                saves,
                adapter=seq.submit.adapter,
                rope_shift=seq.rope_shift,
            )
            for seq, count in chains
            for state, saves in [states.plan(seq, count) if states else (ZERO_STATE, [])]
        ]
        return [
            _with_images(span, seq) if seq.computed < seq.plain_from else span
            for span, (seq, _) in zip(spans, chains, strict=True)
        ]

    def advance(self, chains: list[tuple[Seq, int]], merge: bool = True) -> None:
        """Record that this many more of each sequence's tokens are computed, and cache them."""
        states, windowed, caching = self.states, self._windowed, self.caching
        for seq, count in chains:
            if seq.ended:
                continue
            start = seq.computed
            seq.computed = end = start + count
            if end % PAGE_SIZE < count and caching:  # A page has filled up.
                self._publish_full(seq, start, merge)
            # Others may be waiting for a prompt's last page. An answer's is cached when it ends.
            if start < seq.prompt_length:
                self._publish_part(seq)
            if windowed:
                windowed.slide(seq, start)
            if states:
                states.advance(seq, end)

    def accept(self, paths: list[tuple[Seq, list[int]]], alone: bool = True) -> None:
        """Keep the accepted drafts, given by their scratch slots, as far as there are pages.

        `alone` says that no other step is in flight. Otherwise a sequence keeps to the pages that
        it holds: such a step may still use a free page, or have yet to write an equal, cached one.
        """
        for seq, slots in paths if alone else ():
            self.room_for(seq, len(slots))
        paths = [(seq, slots[: self._room_held(seq)]) for seq, slots in paths]
        if paths := [(seq, slots) for seq, slots in paths if slots]:
            for group in self._groups:
                group.copy_accepted(paths)
            if states := self.states:
                self._device.replay([Replay(states.slot(seq), slots) for seq, slots in paths])
            self.advance([(seq, len(slots)) for seq, slots in paths], merge=alone)

    def abandon(self, seq: Seq) -> bool:
        """Its pass has failed. Returns whether it has lost a state, and so must be preempted."""
        if self.states:
            self.states.discard(seq)
        return self.states is not None

    def release(self, seq: Seq) -> None:
        """It has ended, or is preempted. What it has computed stays cached."""
        for key in self._uncomputed_keys(seq):
            if self._computing.get(key) is seq:
                del self._computing[key]
        if self.states:
            self._count_last_row(self.states, seq)
            self.states.release(seq)
        self._publish_part(seq)
        for group in self._groups:
            group.release(seq)
        seq.computed = 0

    def flush(self) -> None:
        for group in self._groups:
            group.pool.flush()
        if self.states:
            self.states.flush()

    def _room_held(self, seq: Seq) -> int:
        return min([len(group.table(seq)) for group in self._groups]) * PAGE_SIZE - seq.computed

    def _count_last_row(self, states: StateCache, seq: Seq) -> None:
        """With two steps in flight, the row of its stop token may have been launched. The state
        then covers that token, and is of use only if the pages are cached as far.
        """
        if states.position(seq) == seq.computed + 1 <= len(seq.tokens):
            seq.computed += 1
            if self.caching:
                self._publish_full(seq, seq.computed - 1)
            if self._windowed:
                self._windowed.slide(seq, seq.computed - 1)

    def _snapshot_fork(self, states: StateCache, seq: Seq, first: int, limit: int) -> None:
        """Ask for a snapshot after the last page that `seq` waits for, or it would wait in vain."""
        keys = (seq.page_key(index, limit) for index in range(first, limit // PAGE_SIZE))
        shared = list(takewhile(self._computing.__contains__, keys))
        states.snapshot_at(self._computing[shared[-1]], (first + len(shared)) * PAGE_SIZE)

    def _uncomputed_keys(self, seq: Seq) -> list[bytes]:
        end = len(seq.tokens) if self.caching else 0
        return [seq.page_key(i, end) for i in range(seq.computed // PAGE_SIZE, end // PAGE_SIZE)]

    def _publish_full(self, seq: Seq, start: int, merge: bool = True) -> None:
        """Cache the pages that have filled up since position `start`."""
        for index in range(start // PAGE_SIZE, seq.computed // PAGE_SIZE):
            key = seq.page_key(index, seq.computed)
            for group in self._groups:
                group.publish_full(seq, index, key, merge)
            self._computing.pop(key, None)

    def _publish_part(self, seq: Seq) -> None:
        for group in self._groups if self.caching else ():
            group.publish_part(seq)


def _with_images(span: Span, seq: Seq) -> Span:
    """A chunk may start within a range, after a cache hit: the rows before it are the same."""
    start, end = span.start, span.start + len(span.tokens)
    return replace(
        span,
        images=[image for image in seq.images if image.start < end and start < image.end],
        rope_shift=sum(image.rope_shift for image in seq.images if image.end <= start),
        bidirectional=[(max(a, start), b) for a, b in seq.bidirectional if start < b <= end],
    )
