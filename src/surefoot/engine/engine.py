"""The step: schedule, propose, forward, verify, commit."""

import logging
import time
from collections.abc import Callable

from surefoot.core.batch import Span
from surefoot.core.config import EngineConfig
from surefoot.core.messages import (
    Abort,
    Command,
    FlushCache,
    Load,
    StepResult,
    Submit,
    Update,
    Vocabulary,
)
from surefoot.core.sequence import Seq
from surefoot.engine.arrivals import Intake
from surefoot.engine.cache.pool import Pool
from surefoot.engine.scheduler import Plan, Scheduler
from surefoot.engine.token_budget import Pacer
from surefoot.sampling.rules import Rules
from surefoot.sampling.verifier import Walk, verify
from surefoot.speculation.speculator import Speculator
from surefoot.workers.start import open_worker
from surefoot.workers.worker import Worker

logger = logging.getLogger(__name__)

# Is told, before a step's first pass, each sequence's id and where its chain ends.
Announce = Callable[[list[tuple[int, int]]], None]


class Engine:
    """One thread drives it. Only `progress` may be called from another."""

    def __init__(
        self,
        config: EngineConfig,
        worker: Worker | None = None,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        worker = worker or open_worker(config)
        self.info = worker.info
        self._worker = worker
        self._clock = clock
        self._pool = Pool(self.info.pages)
        self._scheduler = Scheduler(
            self._pool, config.max_num_seqs, config.enable_prefix_caching, worker.target.copy_slots
        )
        self._pacer = Pacer(config.max_num_batched_tokens)
        self._speculator = Speculator(config, worker, self._pool.draft_marks, clock)
        self._intake = Intake(Vocabulary(self.info.vocab_size, []), self.info)
        self._scheduled: dict[int, Rules] = {}  # Every sequence that the scheduler has.
        self._streams = 0  # How many of them got a token in the last step.
        self._steps = 0
        # Is shown each sequence as it ends, while it still holds its pages.
        self.on_end: Callable[[Seq], None] = lambda seq: None

    @property
    def busy(self) -> bool:
        return bool(self._scheduled or self._intake)

    def handle(self, command: Command) -> None:
        match command:
            case Vocabulary():
                self._intake = Intake(command, self.info)
                # Not before: until now, the front was loading its tokenizer on the same cores.
                self._speculator.calibrate()
            case Submit():
                self._intake.add(command)
            case Abort():
                for seq_id in command.ids:
                    self._intake.discard(seq_id)
                    self._remove(seq_id)
            case FlushCache():
                self._pool.flush()
                self._speculator.flush()

    def prepare_grammars(self) -> None:
        """Index the vocabulary now. Otherwise the first grammar does, and holds up the streams."""
        self._intake.compiler.prepare()

    def step(self, announce: Announce | None = None) -> StepResult:
        """Advance the sequences by one pass of the target."""
        self._steps += 1
        updates = self._take_in() if self._intake else []
        streams = min(self._streams, self._scheduler.running)  # Some may have been aborted.
        plan = self._scheduler.plan(self._pacer.rows(streams))
        if plan.chains:
            if announce:
                announce([(seq.id, seq.computed + count) for seq, count in plan.chains])
            updates += self._run(plan)
        return StepResult(updates, self._load_after(plan))

    def load(self) -> Load:
        return self._load_after(Plan())

    def progress(self) -> int:
        return self._steps + self._worker.progress()

    def close(self) -> None:
        self._scheduled.clear()
        self._intake.close()
        self._speculator.flush()
        self._worker.close()

    def _take_in(self) -> list[Update]:
        accepted, refused = self._intake.take(wait=not self._scheduled)
        for rules in accepted:
            self._scheduled[rules.seq.id] = rules
            self._scheduler.add(rules.seq)
        return refused

    def _run(self, plan: Plan) -> list[Update]:
        started = self._clock()
        chains = [(self._scheduled[seq.id], count) for seq, count in plan.chains]
        prompt_rows = sum(count for _, count in chains if count > 1)
        drafts = self._speculator.propose([] if self._pacer.lean else chains)

        walks, row = [], 0
        for rules, count in chains:
            seq = rules.seq
            tokens = seq.tokens[seq.computed : seq.computed + count].tolist()
            span = Span(seq.pages, seq.computed, tokens, drafts.get(seq.id, ()))
            walks.append(Walk(rules, span, row))
            row += span.rows
        try:
            self._worker.target.forward([walk.span for walk in walks])
            verify(self._worker.target, walks, self._speculator.study)
        except MemoryError:
            if row == 1:
                raise
            # No sequence has changed yet, so the next step simply takes the same rows, or fewer.
            logger.warning("A step of %d rows ran out of memory. Steps shrink for a while.", row)
            self._pacer.shrink(row)
            return []
        self._commit(walks)

        self._speculator.settle(walks)
        self._pacer.record(prompt_rows, self._clock() - started)
        updates = [walk.update for walk in walks]
        self._streams = sum(1 for update in updates if update.tokens and not update.finish)
        return [u for u in updates if u.tokens or u.prompt_scores or u.finish]

    def _commit(self, walks: list[Walk]) -> None:
        """Keep the new tokens, and as much of the accepted rows' KV as free pages allow."""
        sources: list[int] = []
        targets: list[int] = []
        computed = []
        for walk in walks:
            seq, update = walk.rules.seq, walk.update
            seq.tokens.extend(update.tokens)
            seq.unscored += len(update.prompt_scores)
            update.cached_tokens = seq.cached_tokens or 0
            end = seq.computed + len(walk.span.tokens)
            kept = self._scheduler.extend(seq, end + len(walk.accepted_slots))
            sources += walk.accepted_slots[: kept - end]
            targets += map(seq.slot, range(end, kept))
            computed.append(kept)
        if sources:
            self._worker.target.copy_slots(sources, targets)
        for walk, kept in zip(walks, computed, strict=True):
            self._scheduler.advance(walk.rules.seq, kept)
            if walk.update.finish:
                self._remove(walk.update.id)

    def _remove(self, seq_id: int) -> None:
        if rules := self._scheduled.pop(seq_id, None):
            self.on_end(rules.seq)
            self._scheduler.remove(rules.seq)
            self._speculator.forget(rules.seq)

    def _load_after(self, plan: Plan) -> Load:
        load = Load(
            running=self._scheduler.running,
            waiting=self._scheduler.waiting + len(self._intake),
            pool_usage=self._pool.held / self._pool.size,
            preempted=[seq.id for seq in plan.preempted],
        )
        for seq in plan.admitted:
            load.admitted.append(seq.id)
            load.cache_queries += seq.submit.prompt_length
            load.cache_hits += seq.cached_tokens or 0
        return load
