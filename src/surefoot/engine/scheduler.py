"""Decides which tokens each step computes, and which pages hold them."""

from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from surefoot.core.batch import PAGE_SIZE, pages_for
from surefoot.core.sequence import Seq
from surefoot.engine.cache.pool import Pool
from surefoot.engine.cache.prefix_index import PrefixIndex
from surefoot.engine.queue import Queue

# If another sequence is about to compute this many tokens of its prefix, a sequence waits a step.
_MIN_TOKENS_TO_AWAIT = 16

CopySlots = Callable[[Sequence[int], Sequence[int]], None]


@dataclass
class Plan:
    """How many of each sequence's pending tokens a step computes, and who started or lost pages."""

    chains: list[tuple[Seq, int]] = field(default_factory=list)
    prompt_rows: int = 0  # Of the chains that are longer than one row.
    admitted: list[Seq] = field(default_factory=list)  # For the first time.
    preempted: list[Seq] = field(default_factory=list)


class _Prefix(NamedTuple):
    pages: list[int]  # Whole ones, to be shared.
    key: bytes  # Of the first page that is not wholly cached.
    part: int  # How many of that page's tokens are cached all the same.
    source: int  # The page that they can be copied from.


class _Admission(Enum):
    STARTED = auto()
    AWAITS_PREFIX = auto()
    NO_PAGES = auto()


class Scheduler:
    """There are no prefill and decode phases: a sequence just has tokens that are not computed."""

    def __init__(self, pool: Pool, max_seqs: int, caching: bool, copy_slots: CopySlots) -> None:
        self._pool = pool
        self._max_seqs = max_seqs
        self._caching = caching
        self._copy_slots = copy_slots
        # Only running sequences hold pages: enough for all the tokens that they have.
        self._running: dict[int, Seq] = {}  # Oldest first.
        # Preempted, or waiting for another to compute a shared prefix. They count towards
        # `max_seqs`, and start before anything in the queue.
        self._paused: dict[int, Seq] = {}
        self._queue = Queue()
        self._computing: dict[bytes, Seq] = {}  # By page key: who is about to compute that page.

    @property
    def running(self) -> int:
        return len(self._running)

    @property
    def waiting(self) -> int:
        return len(self._paused) + len(self._queue)

    def add(self, seq: Seq) -> None:
        self._queue.add(seq)

    def remove(self, seq: Seq) -> None:
        if seq.id in self._running:
            self._release(seq)
        elif self._paused.pop(seq.id, None) is None:
            self._queue.remove(seq)

    def plan(self, rows: int) -> Plan:
        """Spend up to `rows` rows: on decoding sequences first, then on prompts, oldest first."""
        plan = Plan()
        self._preempt_for_pages(plan)
        running = self._running.values()
        plan.chains = [(seq, 1) for seq in running if len(seq.tokens) - seq.computed == 1][:rows]
        rows -= len(plan.chains)
        for seq in running if len(plan.chains) < len(running) else ():
            if rows and seq.pending > 1:
                rows -= self._schedule(seq, rows, plan)
        if not plan.preempted:
            self._admit(rows, plan)
        return plan

    def extend(self, seq: Seq, tokens: int) -> int:
        """Allocate pages for `tokens` tokens, preempting nobody. Returns how many have pages."""
        while len(seq.pages) * PAGE_SIZE < tokens and self._pool.available:
            seq.pages.append(self._pool.allocate())
        return min(tokens, len(seq.pages) * PAGE_SIZE)

    def advance(self, chains: list[tuple[Seq, int]]) -> None:
        """Record that the KV holds this many more of each sequence's tokens, and cache them."""
        for seq, count in chains:
            if seq.ended:
                continue
            start = seq.computed
            seq.computed = end = start + count
            if end % PAGE_SIZE < count:  # A page has filled up.
                self._publish_full(seq, start)
            # Others may be waiting for a prompt's last page. An answer's is cached when it ends.
            if start < seq.prompt_length:
                self._publish_part(seq)

    def _schedule(self, seq: Seq, rows: int, plan: Plan) -> int:
        count = min(seq.pending, rows)
        plan.chains.append((seq, count))
        if count > 1:
            plan.prompt_rows += count
        return count

    def _preempt_for_pages(self, plan: Plan) -> None:
        """Preempt the youngest first. The oldest never is, as any one sequence fits the pool."""
        for seq in [s for s in self._running.values() if len(s.pages) * PAGE_SIZE < len(s.tokens)]:
            while seq.id in self._running and self.extend(seq, len(seq.tokens)) < len(seq.tokens):
                youngest = next(reversed(self._running.values()))
                self._release(youngest)
                self._paused = {youngest.id: youngest} | self._paused
                plan.preempted.append(youngest)

    def _admit(self, rows: int, plan: Plan) -> None:
        if not (self._paused or self._queue):
            return
        paused = iter(list(self._paused.values()))
        begun = PrefixIndex()  # The first page that each sequence admitted here will write.
        while rows:
            seq = next(paused, None)
            if seq is None:
                if not self._queue or self.running + len(self._paused) >= self._max_seqs:
                    return
                seq = self._queue.first()
            admission = self._start(seq, begun)
            if admission is _Admission.NO_PAGES:
                return  # Nobody overtakes, or a long prompt might wait for ever.
            if self._paused.pop(seq.id, None) is None:
                self._queue.remove(seq)
            if admission is _Admission.AWAITS_PREFIX:
                self._paused[seq.id] = seq
                continue
            if seq.cached_tokens is None:
                seq.cached_tokens = min(seq.computed, seq.prompt_length)
                plan.admitted.append(seq)
            index = seq.computed // PAGE_SIZE
            if self._caching:
                begun.add(seq.pages[index], seq.page_key(index, seq.computed + rows))
            rows -= self._schedule(seq, rows, plan)

    def _start(self, seq: Seq, begun: PrefixIndex) -> _Admission:
        cached, key, part, source = self._cached_prefix(seq)
        if key in self._computing or begun.longest(key)[0] >= part + _MIN_TOKENS_TO_AWAIT:
            return _Admission.AWAITS_PREFIX
        needed = (
            pages_for(len(seq.tokens)) - len(cached) + sum(map(self._pool.is_evictable, cached))
        )
        headroom = self.running  # A page for each running sequence to grow into.
        if needed + headroom > self._pool.available:
            return _Admission.NO_PAGES

        for page in cached:
            self._pool.hold(page)
        seq.pages, seq.computed = array("i", cached), len(cached) * PAGE_SIZE
        self.extend(seq, len(seq.tokens))
        self._running[seq.id] = seq
        for key in self._uncomputed_keys(seq):
            self._computing.setdefault(key, seq)
        # Copy now: `extend` may have evicted the source page, and the next pass could overwrite it.
        first, target = source * PAGE_SIZE, seq.slot(seq.computed)
        if part and first != target:
            self._copy_slots(list(range(first, first + part)), list(range(target, target + part)))
        seq.computed += part
        return _Admission.STARTED

    def _cached_prefix(self, seq: Seq) -> _Prefix:
        # The cache holds no logits, so a row must run if a token is drawn or scored after it.
        first_wanted = seq.unscored if seq.unscored < seq.prompt_length else len(seq.tokens)
        end = first_wanted - 1 if self._caching else 0
        pages: list[int] = []
        while True:
            key = seq.page_key(len(pages), end)
            tokens, page = self._pool.find(key)
            if tokens < PAGE_SIZE:
                return _Prefix(pages, key, tokens, page)
            pages.append(page)

    def _uncomputed_keys(self, seq: Seq) -> list[bytes]:
        end = len(seq.tokens) if self._caching else 0
        return [seq.page_key(i, end) for i in range(seq.computed // PAGE_SIZE, end // PAGE_SIZE)]

    def _publish_full(self, seq: Seq, start: int) -> None:
        """Cache the pages that have filled up since position `start`."""
        for index in range(start // PAGE_SIZE, seq.computed // PAGE_SIZE) if self._caching else ():
            key = seq.page_key(index, seq.computed)
            seq.pages[index] = self._pool.publish(seq.pages[index], key)
            self._computing.pop(key, None)

    def _publish_part(self, seq: Seq) -> None:
        index, part = divmod(seq.computed, PAGE_SIZE)
        if self._caching and part:
            self._pool.publish_part(seq.pages[index], seq.page_key(index, seq.computed))

    def _release(self, seq: Seq) -> None:
        for key in self._uncomputed_keys(seq):
            if self._computing.get(key) is seq:
                del self._computing[key]
        self._publish_part(seq)
        self._pool.release(seq.pages)
        seq.pages, seq.computed = array("i"), 0
        del self._running[seq.id]
