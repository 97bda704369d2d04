"""Keeps the books between jobs and an engine: what to tell it, and what its answers mean.

It does no I/O and takes no lock. `LLM` drives it inline, and `SupervisedEngine` from a thread.
"""

import itertools
import logging
import time
from collections import deque
from collections.abc import Iterable, Sequence

from surefoot.core.config import EngineConfig
from surefoot.core.errors import InvalidRequest, RequestFailed, SurefootError
from surefoot.core.messages import Abort, Command, FlushCache, StepResult, Update
from surefoot.frontend.requests.outputs import FinishReason
from surefoot.frontend.requests.size_limit import SizeLimit
from surefoot.frontend.requests.state import RequestState, Sample
from surefoot.frontend.requests.stats import Stats
from surefoot.frontend.supervision.recovery import CrashNote, CrashTracker

logger = logging.getLogger(__name__)

NEAR_END = 16  # Tokens that a few quick steps can give.

_ids = itertools.count()


class RequestGroup:
    """Jobs that were submitted together. To the engine they are one request, with one turn."""

    def __init__(
        self, jobs: Sequence[RequestState], size_limit: SizeLimit | None = None, interval: int = 1
    ) -> None:
        self.id = next(_ids)
        self.jobs = jobs
        self.size_limit = size_limit
        self.interval = interval  # The fewest tokens in a delta, but for a first or a last.
        self.unfinished = len(jobs)
        self.news: dict[RequestState, None] = {}  # Jobs that have an output to take.
        by_priority = sorted(jobs, key=lambda job: job.submit.priority)
        self.held = deque(sample for job in by_priority for sample in job.samples)
        self.in_engine = 0


class Dispatcher:
    def __init__(self, config: EngineConfig) -> None:
        self.stats = Stats()
        self.orders: dict[RequestGroup, None] = {}  # The unfinished, oldest first.
        self.sequences = 0  # Unfinished.
        # The engine gets no more of an order than it could soon run: each copy of a prompt costs
        # it memory, and a small request can ask for very many.
        self._window = 2 * config.max_num_seqs
        self._order_of: dict[RequestState, RequestGroup] = {}
        self._in_engine: dict[int, Sample] = {}
        self._crashes: CrashTracker[Sample] = CrashTracker()
        self._may_send: dict[RequestGroup, None] = {}
        self._with_news: dict[RequestGroup, None] = {}
        self._to_abort: list[int] = []
        self._flush = False
        self._last_step_at = 0.0

    @property
    def expects_results(self) -> bool:
        return bool(self._in_engine)

    @property
    def can_wait(self) -> bool:
        """Whether all sequences are in mid-answer, so that no first token or known end is due."""
        return bool(self._in_engine) and all(
            0 < len(sample.tokens) < sample.job.submit.max_tokens - NEAR_END
            for sample in self._in_engine.values()
        )

    def admit(self, order: RequestGroup) -> None:
        if order.jobs:
            self.orders[order] = self._may_send[order] = None
            self._order_of |= dict.fromkeys(order.jobs, order)
            self.sequences += len(order.held)

    def abort(self, jobs: Iterable[RequestState], error: SurefootError | None = None) -> None:
        """Ends whatever is unfinished of `jobs`; as failed, if there is an `error`."""
        for job in jobs:
            if job in self._order_of:
                job.error = error
                self._end_job(job, "error" if error else "abort")

    def all_jobs(self) -> list[RequestState]:
        return list(self._order_of)

    def flush_cache(self) -> None:
        self._flush = True

    def take_commands(self) -> list[Command]:
        """What the engine has yet to be told."""
        submits: list[Command] = []
        if suspect := self._crashes.isolated():
            if suspect.id is None:
                self._withdraw_all()
                submits.append(self._send(suspect))
        else:
            for order in self._may_send:
                while order.held and order.in_engine < self._window:
                    sample = order.held.popleft()
                    if sample.id is None and not sample.finish_reason:
                        submits.append(self._send(sample))
            self._may_send = {}

        commands: list[Command] = [Abort(self._to_abort)] if self._to_abort else []
        commands += [FlushCache()] if self._flush else []
        self._to_abort, self._flush = [], False
        return commands + submits

    def take_news(self) -> Iterable[RequestGroup]:
        """The orders that have gained an output since the last call."""
        orders, self._with_news = self._with_news, {}
        return orders

    def apply(self, result: StepResult, ended: float | None = None) -> None:
        """A result that is read late comes with the time at which its step `ended`."""
        now, stats, load = ended or time.time(), self.stats, result.load
        stats.running, stats.pool_usage = load.running, load.pool_usage
        stats.preemptions += len(load.preempted)
        stats.cache_queries += load.cache_queries
        stats.cache_hits += load.cache_hits
        for id in load.preempted:
            if sample := self._in_engine.get(id):
                sample.preemptions += 1
        for id in load.admitted:
            if (sample := self._in_engine.get(id)) and sample.scheduled_at is None:
                # It was admitted before the step, which began when the last one ended.
                metrics = sample.job.metrics
                sample.scheduled_at = max(self._last_step_at, metrics.arrival_time)
                metrics.first_scheduled_time = metrics.first_scheduled_time or sample.scheduled_at
        self._last_step_at = now
        for update in result.updates:
            if sample := self._in_engine.get(update.id):  # Or else it ran past its end.
                try:
                    self._update(sample, update, now)
                except SurefootError as error:
                    self.abort([sample.job], error)
                except Exception as error:  # Say, a tokenizer that cannot decode some token.
                    logger.exception("A request's output could not be handled.")
                    self.abort([sample.job], RequestFailed(f"Internal error: {error!r}"))

    def recover(self, evidence: CrashNote | None) -> bool:
        """Prepares for a new engine after a crash. Returns whether a request was found to blame."""
        culprit = self._crashes.record_crash(self._in_engine, evidence)
        if culprit:
            self.abort(
                [culprit.job],
                RequestFailed("This request crashed the engine each time that it ran alone."),
            )
        self._withdraw_all()
        self._to_abort = []
        self.stats.running, self.stats.pool_usage = 0, 0.0
        self.stats.restarts += 1
        return culprit is not None

    def _send(self, sample: Sample) -> Command:
        # A new id each time, so that no late update is taken for one of this run's.
        order, sample.id = self._order_of[sample.job], next(_ids)
        order.in_engine += 1
        self._in_engine[sample.id] = sample
        return sample.submit(sample.id, order.id)

    def _withdraw(self, sample: Sample, tell_engine: bool = True) -> None:
        if sample.id is not None:
            order = self._order_of[sample.job]
            order.in_engine -= 1
            self._may_send[order] = None
            del self._in_engine[sample.id]
            if tell_engine:
                self._to_abort.append(sample.id)
            sample.id = None

    def _withdraw_all(self) -> None:
        for sample in reversed(list(self._in_engine.values())):
            self._withdraw(sample)
            self._order_of[sample.job].held.appendleft(sample)
        self._may_send = dict(self.orders)

    def _update(self, sample: Sample, update: Update, now: float) -> None:
        job, stats = sample.job, self.stats
        order = self._order_of[job]
        if sample.index == 0 and job.cached_tokens is None:
            job.cached_tokens = update.cached_tokens
            stats.prompt_tokens += job.submit.prompt_length
        if order.size_limit:
            order.size_limit.spend(job, len(update.tokens))
        if update.prompt_scores:
            job.prompt_logprobs += map(job.logprobs, update.prompt_scores)

        if kept := sample.extend(update):
            self._crashes.clear(sample)
            self._count_tokens(sample, kept, now)
        if update.drafted:
            stats.count_draft(update.drafted, min(update.accepted, kept))
        if sample.finish_reason:
            self._retire(sample, now, tell_engine=update.finish is None)
        elif update.finish == "error":
            raise (InvalidRequest if update.invalid else RequestFailed)(str(update.error))
        elif update.prompt_scores or (kept and sample.has_delta(order.interval)):
            self._note_change(sample)

    def _count_tokens(self, sample: Sample, count: int, now: float) -> None:
        job, stats = sample.job, self.stats
        job.generated_tokens += count
        stats.generation_tokens += count
        stats.decode_steps += 1
        if sample.first_token_at:
            stats.inter_token_latency.observe(now - sample.last_token_at)
        else:
            sample.first_token_at = now
            job.metrics.first_token_time = job.metrics.first_token_time or now
            stats.time_to_first_token.observe(now - job.metrics.arrival_time)
        sample.last_token_at = job.metrics.last_token_time = now

    def _end_job(self, job: RequestState, reason: FinishReason) -> None:
        now = time.time()
        for sample in job.samples:
            if not sample.finish_reason:
                sample.end(reason)
                self._retire(sample, now)

    def _retire(self, sample: Sample, now: float, tell_engine: bool = True) -> None:
        job, order = sample.job, self._order_of[sample.job]
        self._withdraw(sample, tell_engine)
        self._crashes.clear(sample)
        self._count_end(sample, now)
        self.sequences -= 1
        job.unfinished -= 1
        self._note_change(sample)
        if not job.unfinished:
            job.metrics.finished_time = now
            del self._order_of[job]
            order.unfinished -= 1
            if not order.unfinished:
                del self.orders[order]

    def _count_end(self, sample: Sample, now: float) -> None:
        stats, arrival = self.stats, sample.job.metrics.arrival_time
        stats.finished[str(sample.finish_reason)] += 1
        if sample.finish_reason in ("abort", "error"):
            return
        scheduled, first_token = sample.scheduled_at or arrival, sample.first_token_at or now
        stats.e2e_request_latency.observe(now - arrival)
        stats.request_queue_time.observe(scheduled - arrival)
        stats.request_prefill_time.observe(first_token - scheduled)
        stats.request_decode_time.observe(now - first_token)
        if (later_tokens := len(sample.tokens) - 1) > 0:
            stats.request_time_per_output_token.observe((now - first_token) / later_tokens)

    def _note_change(self, sample: Sample) -> None:
        job = sample.job
        job.changed[sample] = None
        if job.has_output:
            order = self._order_of[job]
            order.news[job] = self._with_news[order] = None
