"""The step: schedule, launch a forward pass, sample, and collect the tokens."""

import logging
import time
from collections.abc import Callable
from typing import NamedTuple

from surefoot.core.config import EngineConfig
from surefoot.core.errors import EngineUnavailable, SurefootError
from surefoot.core.messages import (
    Abort,
    Command,
    Done,
    Load,
    Refusal,
    Release,
    StepResult,
    Submit,
    Update,
    Vocabulary,
)
from surefoot.core.orders import FlushCache, Free, LoadWeights, OpenCaches, Order, Reload
from surefoot.core.sequence import Seq
from surefoot.engine.arrivals import Arrivals
from surefoot.engine.cache.manager import CacheManager
from surefoot.engine.cache.states import StateCache
from surefoot.engine.scheduler import Plan, Scheduler
from surefoot.engine.token_budget import TokenBudget
from surefoot.sampling.pooling import PoolingStep
from surefoot.sampling.rules import Rules
from surefoot.sampling.verifier import Verifier
from surefoot.speculation.speculator import Speculator
from surefoot.workers.start import open_worker
from surefoot.workers.worker import Worker

logger = logging.getLogger(__name__)

_ADAPTER_LOST = "The engine could not load this adapter again. See its log, and load it anew."

# Pairs of a sequence's id and how many of its tokens a step leaves computed.
Positions = list[tuple[int, int]]
# Is told, before each pass, the positions of all steps in flight. After a crash, they show which
# sequences may have caused it.
Announce = Callable[[Positions], None]


class _InFlight(NamedTuple):
    """A step that has been launched, and not yet collected."""

    verifier: Verifier | PoolingStep
    positions: Positions
    prompt_rows: int
    streams: int
    speculates: bool
    with_placeholders: list[Seq]  # Their last token stands for one that this step draws.


class Engine:
    """One thread drives it. Only `progress` may be called from another.

    With two steps in flight, a pass is launched before the tokens of the step before it have
    reached the host, so that a GPU never waits for Python. Until they do, each sequence ends with
    a placeholder, which the worker replaces on the device. A sequence that turns out to have ended
    has then wasted one row. The device runs its work in order, so pages can be freed, and cached,
    as soon as the passes that write them have been launched.
    """

    def __init__(
        self,
        config: EngineConfig,
        worker: Worker | None = None,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        worker = worker or open_worker(config)
        self.info = worker.info
        config = self.info.config  # With the device's defaults filled in.
        self._worker = worker
        self._clock = clock
        self._overlaps = config.steps_in_flight == 2
        self._start_empty()
        self._budget = TokenBudget(config.max_num_batched_tokens, self.info.step_seconds)
        self._arrivals = Arrivals(Vocabulary(self.info.vocab_size, []), self.info)
        self._scheduled: dict[int, Rules] = {}  # Every sequence that the scheduler has, by id.
        self._in_flight: _InFlight | None = None
        self._collected_at = 0.0
        self._streams = 0  # How many sequences drew a token in the last step, and go on.
        self._steps = 0
        # Is shown each sequence as it ends, while it still holds its pages.
        self.on_end: Callable[[Seq], None] = lambda seq: None

    @property
    def busy(self) -> bool:
        return bool(self._scheduled or self._arrivals)

    def handle(self, command: Command) -> Done | None:
        match command:
            case Vocabulary():
                self._arrivals = Arrivals(command, self.info)
                # The front has finished loading its tokenizer, so it will not disturb the timings.
                self.speculator.measure_costs()
            case Submit():
                self._arrivals.add(command)
            case Abort():
                for seq_id in command.ids:
                    self._arrivals.discard(seq_id)
                    self._remove(seq_id)
            case Release():
                for request in command.requests:
                    self._arrivals.release(request)
            case _:
                return self._answer(command)
        return None

    def prepare_grammars(self) -> None:
        """Index the vocabulary now. Otherwise the first grammar does, and holds up the streams."""
        self._arrivals.compiler.prepare()

    def step(self, announce: Announce | None = None) -> StepResult:
        """Launch one pass of the target. Returns the updates of the steps that were collected."""
        self._steps += 1
        updates = self._take_arrivals()
        streams = min(self._streams, self._scheduler.running)  # Some may have been aborted.
        speculates = not self._budget.short_of_memory and self.speculator.wants_step(streams)
        if speculates:
            updates += self._collect()  # Proposers need each sequence's last token.

        plan = self._scheduler.plan(self._budget.rows(streams))
        positions = [(seq.id, seq.computed + count) for seq, count in plan.chains]
        if announce:
            earlier = self._in_flight.positions if self._in_flight else []
            announce(earlier + positions)

        verifier = self._prepare(plan, speculates)
        launched = bool(plan.chains) and self._try_to(verifier.launch, plan, verifier.rows)
        updates += self._collect()  # The step before, while this one's pass runs.
        if launched and self._try_to(verifier.sample, plan, verifier.rows):
            self._cache.advance(plan.chains)
            # After a tree, a sequence's length is not known until the step is collected.
            overlaps = self._overlaps and not speculates
            extended = verifier.add_placeholders() if overlaps else []
            self._streams = len(extended)
            self._in_flight = _InFlight(
                verifier, positions, plan.prompt_rows, streams, speculates, extended
            )
            if not overlaps:
                updates += self._collect()
        return StepResult(updates, self._load_after(plan))

    def load(self) -> Load:
        return self._load_after(Plan())

    def progress(self) -> int:
        return self._steps + self._worker.progress()

    def close(self) -> None:
        self._scheduled.clear()
        self._in_flight = None
        self._arrivals.close()
        self.speculator.flush()
        self._worker.close()

    def _start_empty(self) -> None:
        """Makes all that depends on the worker's runners, or remembers what they have computed."""
        worker, config = self._worker, self.info.config
        self._cache = CacheManager(self.info, worker.target)
        self._scheduler = Scheduler(self._cache, config.max_num_seqs)
        # A drafter shares the target's page ids, but has recurrent states of its own.
        draft_marks = self._cache.full.pool.draft_marks
        draft_states = StateCache(self.info.states, config.enable_prefix_caching)
        self.speculator = Speculator(
            config, worker, draft_marks, draft_states, self._cache.spans, self._clock
        )
        self._has_caches = True

    def _answer(self, order: Order) -> Done:
        try:
            self._carry_out(order)
        except EngineUnavailable:
            raise
        except Exception as error:
            if not isinstance(error, SurefootError | MemoryError):
                logger.exception("%s failed.", type(order).__name__)
            return Done(self.info, Refusal.of(error))
        return Done(self.info)

    def _carry_out(self, order: Order) -> None:
        match order:
            case FlushCache():
                self._cache.flush()
                self.speculator.flush()
            case Reload():
                self._reload(order)
            case _:
                self._worker.control(order)

    def _reload(self, order: Reload) -> None:
        assert not self.busy
        worker, had_caches = self._worker, self._has_caches
        self.speculator.flush()
        self._in_flight, self._has_caches = None, False
        worker.control(Free(weights=False))  # New weights lie beside the old ones at first.
        try:
            if order.source or order.weights:
                worker.control(LoadWeights(order.source))
        except Exception:
            if had_caches:
                self._open_caches(required=True)
            raise
        self.info = worker.info
        if not order.weights:
            worker.control(Free(weights=True))
        elif order.caches:
            self._open_caches(required=had_caches or order.source is not None)

    def _open_caches(self, required: bool) -> None:
        """If they are required, a failure leaves no way back but a restart."""
        try:
            self._worker.control(OpenCaches())
        except MemoryError as error:
            if required:
                raise EngineUnavailable(f"The caches cannot be opened again: {error}") from error
            self._worker.control(Free(weights=False))
            raise
        self._start_empty()
        self.speculator.measure_costs()

    def _take_arrivals(self) -> list[Update]:
        """Hand new sequences to the scheduler. Returns the errors of those that were refused."""
        idle = not self._scheduled
        accepted, refused = self._arrivals.take(wait=idle) if self._arrivals else ([], [])
        for rules in accepted:
            if (adapter := rules.seq.submit.adapter) and not self._worker.has_adapter(adapter):
                refused.append(Update(rules.seq.id, finish="error", error=_ADAPTER_LOST))
                continue
            self._scheduled[rules.seq.id] = rules
            self._scheduler.add(rules.seq)
        if idle:  # Nobody awaits the step in flight, and idle time is no step's cost.
            self._in_flight, self._collected_at = None, self._clock()
        return refused

    def _prepare(self, plan: Plan, speculates: bool) -> Verifier | PoolingStep:
        """Lay out the step's rows: each sequence's pending tokens, and then its drafts."""
        scheduled, drafts = self._scheduled, {}
        if speculates:
            drafts = self.speculator.propose([(scheduled[s.id], count) for s, count in plan.chains])
        sequences = [scheduled[seq.id] for seq, _ in plan.chains]
        batch = self._cache.spans(plan.chains, drafts)
        if self.info.pooler:
            return PoolingStep(self._worker.target, sequences, batch)
        earlier = self._in_flight.verifier if self._in_flight else None
        return Verifier(
            self._worker.target,
            sequences,
            batch,
            drafts.keys(),
            self.speculator.study,
            earlier_draws=earlier.pending_draws if earlier else 0,
        )

    def _try_to(self, work: Callable[[], None], plan: Plan, rows: int) -> bool:
        """Run `work`. If memory runs out, give up this step, and return False."""
        try:
            work()
        except MemoryError:
            if rows == 1 or not self._budget.can_shrink:
                raise
            logger.warning("A step of %d rows ran out of memory. Steps shrink for a while.", rows)
            self._budget.shrink(rows)
            self._scheduler.abandon(plan)
            return False
        return True

    def _collect(self) -> list[Update]:
        """Wait for the step in flight, if there is one, and give the sequences its tokens."""
        step, self._in_flight = self._in_flight, None
        if step is None:
            return []
        for seq in step.with_placeholders:
            if not seq.ended:
                seq.tokens.pop()
        updates, walks = step.verifier.commit()
        self._cache.accept([(w.rules.seq, w.accepted_slots) for w in walks if w.accepted_slots])
        for walk in walks:
            if walk.update.finish:
                self._remove(walk.update.id)
        self._streams = len([u for u in updates if u.tokens and not u.finish])

        if step.speculates:
            self.speculator.learn(walks)
        started, self._collected_at = self._collected_at, self._clock()
        seconds = self._collected_at - started
        self._budget.record(step.prompt_rows, seconds)
        verifier = step.verifier
        self.speculator.record_step(verifier.batch, verifier.outputs, step.streams, seconds)
        return updates

    def _remove(self, seq_id: int) -> None:
        if rules := self._scheduled.pop(seq_id, None):
            rules.seq.end()
            self.on_end(rules.seq)
            self._scheduler.remove(rules.seq)
            self.speculator.forget(rules.seq)

    def _load_after(self, plan: Plan) -> Load:
        load = Load(
            running=self._scheduler.running,
            waiting=self._scheduler.waiting + len(self._arrivals),
            pool_usage=self._cache.usage,
            preempted=[seq.id for seq in plan.preempted],
        )
        for seq in plan.admitted:
            load.admitted.append(seq.id)
            load.cache_queries += seq.prompt_length
            load.cache_hits += seq.cached_tokens or 0
        return load
