"""Decides which sequences run, and which of their tokens each step computes."""

from dataclasses import dataclass, field
from enum import Enum, auto

from surefoot.core.batch import PAGE_SIZE
from surefoot.core.sequence import Seq
from surefoot.engine.cache.manager import CacheManager
from surefoot.engine.cache.prefix_index import PrefixIndex
from surefoot.engine.queue import Queue

# If another sequence is about to compute this many tokens of its prefix, a sequence waits a step.
_MIN_TOKENS_TO_AWAIT = 16


@dataclass
class Plan:
    """How many of each sequence's pending tokens a step computes, and who started or lost pages."""

    chains: list[tuple[Seq, int]] = field(default_factory=list)
    prompt_rows: int = 0  # Of the chains that are longer than one row.
    started: list[Seq] = field(default_factory=list)  # Or resumed, perhaps from the cache.
    admitted: list[Seq] = field(default_factory=list)  # Of those, the ones that never ran before.
    preempted: list[Seq] = field(default_factory=list)


class _Admission(Enum):
    STARTED = auto()
    AWAITS_PREFIX = auto()
    NO_MEMORY = auto()


class Scheduler:
    """There are no prefill and decode phases: a sequence just has tokens that are not computed."""

    def __init__(self, cache: CacheManager, max_seqs: int) -> None:
        self._cache = cache
        self._max_seqs = max_seqs
        self._running: dict[int, Seq] = {}  # Oldest first. Only these hold memory in the cache.
        # Preempted, or waiting for another to compute a shared prefix. They count towards
        # `max_seqs`, and start before anything in the queue.
        self._paused: dict[int, Seq] = {}
        self._queue = Queue()

    @property
    def running(self) -> int:
        return len(self._running)

    @property
    def waiting(self) -> int:
        return len(self._paused) + len(self._queue)

    def add(self, seq: Seq) -> None:
        self._queue.add(seq)

    def remove(self, seq: Seq) -> None:
        if self._running.pop(seq.id, None):
            self._cache.release(seq)
        elif self._paused.pop(seq.id, None) is None:
            self._queue.remove(seq)

    def micro_batch(self, stages: int) -> tuple[int, int]:
        """How many streams the next step can have, and how many is an even share of them all.

        The others await their token from a step in flight, or are left for the next step.
        """
        pending = [len(seq.tokens) - seq.computed for seq in self._running.values()]
        ready = pending.count(1)
        share = -(-(ready + pending.count(0)) // stages)
        return min(ready, share), share

    def plan(self, rows: int, max_streams: int | None = None) -> Plan:
        """Spend up to `rows` rows: on decoding sequences first, then on prompts, oldest first.

        The last chunk runs over, if it would otherwise end among rows that must run together.
        """
        plan = Plan()
        running = self._running.values()
        # The youngest is preempted first. The oldest never is, as any one sequence fits the cache.
        for seq in self._cache.short_of_pages(running):
            while seq.id in self._running and not self._cache.make_ready(seq):
                youngest = next(reversed(running))
                if not youngest.pending:  # Its token is in flight. An empty plan waits for that.
                    return plan
                self._preempt(youngest, plan)
        streams = [(seq, 1) for seq in running if len(seq.tokens) - seq.computed == 1]
        plan.chains = streams[: min(rows, max_streams or rows)]
        rows -= len(plan.chains)
        for seq in running if len(plan.chains) < len(running) else ():
            if rows > 0 and seq.pending > 1:
                rows -= self._schedule(seq, rows, plan)
        if not plan.preempted:
            self._admit(rows, plan)
        return plan

    def abandon(self, plan: Plan) -> None:
        """The plan's step has failed. Its rows will be planned again."""
        planned = {seq.id for seq, _ in plan.chains}
        for seq in reversed(list(self._running.values())):
            if seq.id in planned and self._cache.abandon(seq):
                self._preempt(seq, plan)

    def _schedule(self, seq: Seq, rows: int, plan: Plan) -> int:
        count = self._cache.chunk(seq, min(seq.pending, rows))
        plan.chains.append((seq, count))
        if count > 1:
            plan.prompt_rows += count
        return count

    def _preempt(self, seq: Seq, plan: Plan) -> None:
        self._cache.release(self._running.pop(seq.id))
        self._paused = {seq.id: seq} | self._paused
        plan.preempted.append(seq)

    def _admit(self, rows: int, plan: Plan) -> None:
        if not (self._paused or self._queue):
            return
        paused = iter(list(self._paused.values()))
        begun = PrefixIndex()  # The first page that each sequence admitted here will write.
        while rows > 0:
            seq = next(paused, None)
            if seq is None:
                if not self._queue or self.running + len(self._paused) >= self._max_seqs:
                    return
                seq = self._queue.first()
            admission = self._start(seq, begun)
            if admission is _Admission.NO_MEMORY:
                return  # Nobody overtakes, or a long prompt might wait for ever.
            if self._paused.pop(seq.id, None) is None:
                self._queue.remove(seq)
            if admission is _Admission.AWAITS_PREFIX:
                self._paused[seq.id] = seq
                continue
            plan.started.append(seq)
            if seq.cached_tokens is None:
                seq.cached_tokens = min(seq.computed, seq.prompt_length)
                plan.admitted.append(seq)
            index = seq.computed // PAGE_SIZE
            if self._cache.caching:
                begun.add(seq.pages[index], seq.page_key(index, seq.computed + rows))
            rows -= self._schedule(seq, rows, plan)

    def _start(self, seq: Seq, begun: PrefixIndex) -> _Admission:
        hit = self._cache.find(seq)
        # Of its first page that is not wholly cached: the tokens that are, and those that will be
        # once this step has run.
        index, cached = divmod(hit.matched, PAGE_SIZE)
        planned, _ = begun.longest(seq.page_key(index, hit.limit))
        if self._cache.awaits_prefix(seq, hit) or planned >= cached + _MIN_TOKENS_TO_AWAIT:
            return _Admission.AWAITS_PREFIX
        # Each running sequence keeps a page to grow into.
        if not self._cache.start(seq, hit, spare_pages=self.running):
            return _Admission.NO_MEMORY
        self._running[seq.id] = seq
        return _Admission.STARTED
