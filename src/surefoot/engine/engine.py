"""The step: schedule, launch a forward pass, sample, and collect the tokens."""

import logging
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import cast

from surefoot.core.config import EngineConfig, max_steps_in_flight, overlaps
from surefoot.core.errors import EngineUnavailable, RankLost, SurefootError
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
from surefoot.speculation.control.controller import ALONE, Company
from surefoot.speculation.speculator import Proposal, Speculator
from surefoot.workers.start import open_worker
from surefoot.workers.worker import Pipeline, Worker

logger = logging.getLogger(__name__)

_ADAPTER_LOST = "The engine could not load this adapter again. See its log, and load it anew."

# Pairs of a sequence's id and how many of its tokens a step leaves computed.
Positions = list[tuple[int, int]]
# Is told, before each pass, the positions of all steps in flight. After a crash, they show which
# sequences may have caused it.
Announce = Callable[[Positions], None]


@dataclass(slots=True)
class _InFlight:
    """A step, from its launch until it is collected."""

    verifier: Verifier | PoolingStep
    positions: Positions
    prompt_rows: int
    streams: int
    proposal: Proposal | None
    began: float
    company: Company = ALONE  # The other steps that were in the pipeline with it.
    with_placeholders: Sequence[Seq] = ()  # Their last token stands for one that this step draws.


class Engine:
    """One thread drives it. Only `progress` may be called from another.

    With two steps in flight, a pass is launched before the tokens of the step before it have
    reached the host, so that a GPU never waits for Python. Until they do, each sequence ends with
    a placeholder, which the worker replaces on the device. A sequence that turns out to have ended
    has then wasted one row. The device runs its work in order, so pages can be freed, and cached,
    as soon as the passes that write them have been launched.

    In a pipeline, each stage runs its work in order too. The streams are divided among as many
    steps as there are stages, and each step is sampled only as it is collected. A sequence that
    awaits its token has nothing pending, so it is in no other step. A prompt's chunks need no
    token, and follow each other.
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
        self._overlaps = overlaps(config)
        self._stages = config.pipeline_parallel_size
        self._max_in_flight = max_steps_in_flight(config)
        self._start_empty()
        self._budget = TokenBudget(config.max_num_batched_tokens, self.info.step_seconds)
        self._arrivals = Arrivals(Vocabulary(self.info.vocab_size, []), self.info)
        self._scheduled: dict[int, Rules] = {}  # Every sequence that the scheduler has, by id.
        self._in_flight: deque[_InFlight] = deque()  # Oldest first.
        self._unreported: list[Update] = []  # Of the steps that were collected before an order.
        self._collected_at = 0.0
        self._streams = 0  # How many sequences drew a token in the last step, and go on.
        self._steps = 0
        # Is shown each sequence as it ends, while it still holds its pages.
        self.on_end: Callable[[Seq], None] = lambda seq: None

    @property
    def busy(self) -> bool:
        return bool(self._scheduled or self._arrivals or self._unreported)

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
                self._unreported = [u for u in self._unreported if u.id not in command.ids]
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
        updates, self._unreported = self._unreported + self._take_arrivals(), []
        if self._stages == 1:
            streams = share = min(self._streams, self._scheduler.running)  # Some may be aborted.
        else:
            streams, share = self._scheduler.micro_batch(self._stages)
        speculates = not self._budget.short_of_memory and self.speculator.wants_step(streams)
        if speculates and self._overlaps:
            updates += self._collect()  # Proposers need each sequence's last token.

        plan = self._scheduler.plan(self._budget.rows(share), share if self._stages > 1 else None)
        positions = [(seq.id, seq.computed + count) for seq, count in plan.chains]
        if announce:
            earlier: Positions = []
            for step in self._in_flight:
                earlier += step.positions
            announce(earlier + positions)

        step = self._prepare(plan, positions, streams, speculates)
        verifier = step.verifier
        launched = bool(plan.chains) and self._try_to(verifier.launch, plan, verifier.rows)
        if self._stages == 1:
            updates += self._collect()  # The step before, while this one's pass runs.
            updates += self._sample(step, plan) if launched else []
        else:
            if launched:
                self._enter_pipeline(step, plan)
            if not launched or len(self._in_flight) == self._max_in_flight:
                updates += self._collect()
        return StepResult(updates, self._load_after(plan))

    def load(self) -> Load:
        return self._load_after(Plan())

    def progress(self) -> int:
        return self._steps + self._worker.progress()

    def close(self) -> None:
        self._scheduled.clear()
        self._in_flight.clear()
        self._unreported.clear()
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
        if not self._scheduled:
            self._drop_in_flight()
        while self._stages > 1 and self._in_flight:  # The last stage may yet need an adapter.
            self._unreported += self._collect()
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
        self._has_caches = False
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
        if idle:
            self._drop_in_flight()
            self._collected_at = self._clock()  # Idle time is no step's cost.
        return refused

    def _drop_in_flight(self) -> None:
        """Nobody awaits these steps. They must still run to their end: their pages are cached."""
        while self._in_flight:
            self._in_flight.popleft()
            if self._stages > 1:
                cast(Pipeline, self._worker.target).run_last_stage()

    def _prepare(
        self, plan: Plan, positions: Positions, streams: int, speculates: bool
    ) -> _InFlight:
        """Lay out the step's rows: each sequence's pending tokens, and then its drafts."""
        began, target, scheduled = self._clock(), self._worker.target, self._scheduled
        proposal = self._propose(plan) if speculates else None
        drafts = proposal.branches if proposal else {}
        sequences = [scheduled[seq.id] for seq, _ in plan.chains]
        batch = self._cache.spans(plan.chains, drafts)
        verifier: Verifier | PoolingStep
        if self.info.pooler:
            verifier = PoolingStep(target, sequences, batch)
        else:
            observe = partial(self.speculator.study, proposal) if proposal else None
            earlier_draws = self._in_flight[-1].verifier.pending_draws if self._in_flight else 0
            verifier = Verifier(target, sequences, batch, drafts.keys(), observe, earlier_draws)
        return _InFlight(verifier, positions, plan.prompt_rows, streams, proposal, began)

    def _propose(self, plan: Plan) -> Proposal:
        # A drafter may read a sequence's pages, which steps in flight may have yet to write.
        unwritten = {seq_id for step in self._in_flight for seq_id, _ in step.positions}
        unwritten.update([seq.id for seq in plan.started if self._in_flight])
        chains = [(self._scheduled[s.id], n) for s, n in plan.chains if s.id not in unwritten]
        rows = sum([count for _, count in plan.chains])
        return self.speculator.propose(chains, rows, len(self._in_flight))

    def _sample(self, step: _InFlight, plan: Plan) -> list[Update]:
        """With one stage: start the draws, and collect them now, unless steps overlap."""
        if not self._try_to(step.verifier.sample, plan, step.verifier.rows):
            return []
        self._cache.advance(plan.chains)
        self._in_flight.append(step)
        # After a tree, a sequence's length is not known until the step is collected.
        if step.proposal or not self._overlaps:
            return self._collect()
        step.with_placeholders = step.verifier.add_placeholders()
        self._streams = len(step.with_placeholders)
        return []

    def _enter_pipeline(self, step: _InFlight, plan: Plan) -> None:
        # A page that is free when the step is collected may be in use by a later one. So the
        # drafts get theirs now.
        drafts = step.proposal.branches if step.proposal else {}
        for seq, count in plan.chains if drafts else ():
            if branches := drafts.get(seq.id):
                self._cache.room_for(seq, count + max([len(each.slots) for each in branches]))
        self._cache.advance(plan.chains)

        for other in self._in_flight:
            for own, beside in (step, other), (other, step):
                kinds = beside.proposal is not None, beside.prompt_rows > 0
                own.company = own.company.joined(len(self._in_flight), *kinds)
        self._in_flight.append(step)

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
        """Wait for the oldest step in flight, if any, and give the sequences its tokens."""
        if not self._in_flight:
            return []
        step, pipelined = self._in_flight.popleft(), self._stages > 1
        verifier = step.verifier
        if pipelined:
            cast(Pipeline, self._worker.target).run_last_stage()
            try:
                verifier.sample()
            except MemoryError as error:  # Later steps build on this one, so it cannot be given up.
                raise RankLost(f"The last stage has run out of memory: {error}") from error
        for seq in step.with_placeholders:
            if not seq.ended:
                seq.tokens.pop()
        updates, walks = verifier.commit()
        if paths := [(w.rules.seq, w.accepted_slots) for w in walks if w.accepted_slots]:
            self._cache.accept(paths, alone=not self._in_flight)
        for walk in walks:
            if walk.update.finish:
                self._remove(walk.update.id)
        self._streams = len([u for u in updates if u.tokens and not u.finish])

        started, self._collected_at = self._collected_at, self._clock()
        seconds = self._collected_at - (step.began if pipelined else started)
        if step.prompt_rows or not step.company.prompts:  # Or else it has waited for one.
            self._budget.record(step.prompt_rows, seconds)
        self.speculator.record_step(
            verifier.batch,
            verifier.outputs,
            step.streams,
            seconds,
            step.company,
            step.proposal,
            walks,
        )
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
