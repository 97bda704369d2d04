"""Decides which sequences to send to the engine, and applies its results to their requests.

It does no I/O and takes no lock. `LLM` drives it inline, and `SupervisedEngine` from a thread.
"""

import copy
import itertools
import logging
import time
from collections import deque
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from typing import NamedTuple

from msgspec.structs import replace

from surefoot.core.errors import InvalidRequest, RequestFailed, SurefootError
from surefoot.core.images import Image
from surefoot.core.messages import (
    Abort,
    Command,
    Constraints,
    EngineInfo,
    Load,
    Release,
    StepResult,
    Update,
)
from surefoot.frontend.control.queue import OrderQueue
from surefoot.frontend.requests.sample import Sample
from surefoot.frontend.requests.size_limit import SizeLimit
from surefoot.frontend.requests.state import RequestState
from surefoot.frontend.requests.stats import Stats
from surefoot.frontend.supervision.crashes import CrashNote, CrashTracker

logger = logging.getLogger(__name__)

NEAR_END = 16  # A sequence with at most this many tokens left may end within a few quick steps.
# A total over all streams. Sending a delta costs far more than a token does, so above this rate
# each delta holds the tokens of several steps, and the event loop keeps time for new requests. A
# first or last token is never held back.
MAX_DELTAS_PER_SECOND = 10_000
MAX_UNMATCHED = 2**17  # Updates of one group that wait to be searched for a stop.
MAX_GRAMMAR_CHARACTERS = 2**18  # Of a group's running sequences. Compiled, about 100 MiB.

_ids = itertools.count()


class WeightsId(NamedTuple):
    version: str = "default"
    fingerprint: str = ""


class RequestGroup:
    """Requests that were submitted together. The scheduler gives them one turn between them."""

    def __init__(
        self,
        requests: Sequence[RequestState],
        info: EngineInfo,
        size_limit: SizeLimit | None = None,
        interval: int = 1,
    ) -> None:
        self.id = next(_ids)
        self.requests = requests
        self.size_limit = size_limit
        self.interval = interval  # The fewest tokens in a delta, except in the first and the last.
        self.unfinished = len(requests)
        self.weights = WeightsId()  # The latest that have served it.
        self.with_output: dict[RequestState, None] = {}  # An ordered set, as in the dispatcher.
        by_priority = sorted(requests, key=lambda request: request.submit.priority)
        self.unsent = deque((each, sample) for each in by_priority for sample in each.samples)
        # How many more sequences the engine may be sent. It gets no more than it could soon run:
        # each copy of a prompt costs it memory, and a small request can ask for very many.
        self.room = 2 * info.config.max_num_seqs
        constraints = (each.submit.constraints for each in requests)
        grammars = {c.id: len(c.grammar or "") for c in constraints if isinstance(c, Constraints)}
        if len(grammars) > 1 and sum(grammars.values()) > MAX_GRAMMAR_CHARACTERS:
            self.room = min(self.room, MAX_GRAMMAR_CHARACTERS // max(grammars.values()) or 1)
        # The engine keeps each `Constraints` until another comes with the same id. So they are sent
        # under a few ids, which are reused: 2,048 prompts may each have a grammar of their own.
        self.max_constraints = self.room
        # Maps `Constraints.id` to the id under which it was sent. Oldest first.
        self.sent_constraints: dict[int, int] = {}
        self.sent_images: set[str] = set()  # The keys of those whose pixels the engine has.

    def without_sent_pixels(self, images: Sequence[Image]) -> list[Image]:
        sent, unsent = self.sent_images, []
        for image in images:
            unsent.append(replace(image, pixels=b"") if image.key in sent else image)
            sent.add(image.key)
        return unsent


class Dispatcher:
    """`admit` a group, send the engine what `take_commands` returns, and `apply` its results."""

    def __init__(self, defers_slow_stops: bool = False) -> None:
        """If it defers them, a `StopMatcher` must take them from `next_unmatched`."""
        self.stats = Stats()
        self.orders = OrderQueue()
        self.weights = WeightsId()
        self.groups: dict[RequestGroup, None] = {}  # The unfinished, oldest first.
        self.sequences = 0  # Unfinished.
        self._group_of: dict[RequestState, RequestGroup] = {}  # Of each unfinished request.
        # By sequence id. A sample has no link to its request, since a cycle would keep whole
        # answers alive until a full garbage collection.
        self._in_engine: dict[int, tuple[RequestState, Sample]] = {}
        self._crashes: CrashTracker[tuple[RequestState, Sample]] = CrashTracker()
        self._may_send: dict[RequestGroup, None] = {}  # Groups that may have sequences to send.
        self._with_output: dict[RequestGroup, None] = {}
        self._defers_slow_stops = defers_slow_stops
        # One entry for each update that has yet to be searched for stops. Groups take turns.
        self._unmatched: dict[RequestGroup, deque[tuple[RequestState, Sample]]] = {}
        # While sequences are held back: the groups that may yet finish, and who waits for that.
        self._finishing: set[RequestGroup] | None = None
        self._emptied: Future[None] = Future()
        self._to_abort: list[int] = []
        self._to_release: list[int] = []
        self._last_step_at = 0.0
        self._holds_deltas = False  # Whether this step's tokens are streamed with a later step's.
        self._last_deltas_at = 0.0

    @property
    def expects_results(self) -> bool:
        return bool(self._in_engine or self.orders.in_engine)

    @property
    def has_commands(self) -> bool:
        return bool(self._to_abort or self._to_release or self._may_send or self.orders)

    @property
    def has_unmatched(self) -> bool:
        return bool(self._unmatched)

    def all_in_mid_answer(self) -> bool:
        """Whether every sequence has its first token, and is not near its `max_tokens`."""
        return bool(self._in_engine) and all(
            0 < len(sample.tokens) < request.submit.max_tokens - NEAR_END
            for request, sample in self._in_engine.values()
        )

    def unfinished_requests(self) -> list[RequestState]:
        return list(self._group_of)

    def admit(self, group: RequestGroup) -> None:
        group.weights = self.weights
        if group.requests:
            self.groups[group] = self._may_send[group] = None
            self._group_of |= dict.fromkeys(group.requests, group)
            self.sequences += len(group.unsent)

    def abort(self, requests: Iterable[RequestState], error: SurefootError | None = None) -> None:
        """Ends whatever is unfinished of `requests`; as failed, if there is an `error`."""
        now = time.time()
        for request in filter(self._group_of.__contains__, requests):
            request.error = error
            for sample in request.samples:
                if not sample.finish_reason:
                    sample.finish_reason = "error" if error else "abort"
                    self._retire(request, sample, now)

    def hold(self, lets_finish: bool) -> Future[None]:
        """Until `release`, no new group starts. The future is done when the engine has none left.

        Groups that are not let finish are taken out of the engine, and go on after the release.
        """
        self._finishing = set(self.groups if lets_finish and self._finishing is None else ())
        self._emptied = Future()
        if not self._finishing:
            self._withdraw_all()
            self._emptied.set_result(None)
        return self._emptied

    def release(self) -> None:
        self._finishing, self._may_send = None, dict(self.groups)

    def take_commands(self) -> list[Command]:
        """What the engine has yet to be told."""
        submits: list[Command] = []
        finishing = self._finishing
        if order := self.orders.take():
            submits.append(order)
        elif self.orders or finishing == set():
            pass
        elif isolated := self._crashes.isolated():
            if isolated[1].id is None:
                self._withdraw_all()
                submits.append(self._send(*isolated))
        else:
            for group in self._may_send:
                while group.unsent and group.room and (finishing is None or group in finishing):
                    request, sample = group.unsent.popleft()
                    if request.awaits(sample):
                        submits.append(self._send(request, sample))
            self._may_send = {}

        commands: list[Command] = [Abort(self._to_abort)] if self._to_abort else []
        commands += [Release(self._to_release)] if self._to_release else []
        self._to_abort, self._to_release = [], []
        return commands + submits

    def take_groups_with_output(self) -> Iterable[RequestGroup]:
        """The groups that have gained an output since the last call."""
        groups, self._with_output = self._with_output, {}
        return groups

    def apply(self, result: StepResult, ended: float | None = None) -> None:
        """Gives a step's tokens to their samples. `ended` is when it ended, if not just now."""
        now, stats = ended or time.time(), self.stats
        tokens_before = stats.prompt_tokens + stats.generation_tokens
        self._apply_load(result.load)
        updates = result.updates
        waited = abs(now - self._last_deltas_at)  # The clock may have been set back.
        self._holds_deltas = len(updates) > waited * MAX_DELTAS_PER_SECOND
        if self._holds_deltas:
            updates = self._append_plain_tokens(updates, now)
        elif updates:
            self._last_deltas_at = now
        self._last_step_at = now
        for update in updates:
            if sequence := self._in_engine.get(update.id):  # Unless it was aborted since.
                request, sample = sequence
                try:
                    self._update(request, sample, update, now)
                except Exception as error:
                    self.fail(request, error)
        self._holds_deltas = False
        if tokens := stats.prompt_tokens + stats.generation_tokens - tokens_before:
            stats.iteration_tokens_total.observe(tokens)

    def fail(self, request: RequestState, error: Exception) -> None:
        """Ends a request whose output could not be handled."""
        if not isinstance(error, SurefootError):  # Say, a tokenizer cannot decode some token.
            logger.error("A request's output could not be handled.", exc_info=error)
            error = RequestFailed(f"Internal error: {error!r}")
        # A copy has no traceback, which would keep the answer alive in a cycle.
        self.abort([request], copy.copy(error))

    def next_unmatched(self) -> tuple[RequestState, Sample] | None:
        """A sample whose oldest unmatched update is due for `find_stop`. Groups take turns."""
        while self._unmatched:
            group = next(iter(self._unmatched))
            queue = self._unmatched.pop(group)
            request, sample = queue.popleft()
            if queue:
                self._unmatched[group] = queue
            if not sample.finish_reason:
                return request, sample
            sample.unmatched.clear()
        return None

    def apply_matched(self, request: RequestState, sample: Sample) -> None:
        update = sample.unmatched.pop(0)
        if not sample.finish_reason:
            self._extend(self._group_of[request], request, sample, update, time.time())

    def recover(self, note: CrashNote | None) -> bool:
        """After a crash, queues every sequence again for the next engine.

        Returns whether a request was found to be the cause. That one fails.
        """
        in_order = self.orders.in_engine and not note  # Then no sequence is to blame.
        self.orders.recover()
        if cause := None if in_order else self._crashes.record_crash(self._in_engine, note):
            logger.error("A request crashed the engine each time it ran, and has been failed.")
            error = RequestFailed("This request crashed the engine each time that it ran alone.")
            self.abort([cause[0]], error)
        self._withdraw_all()
        self._to_abort, self._to_release = [], []
        for group in self.groups:
            group.sent_constraints.clear()
            group.sent_images.clear()
        self.stats.running, self.stats.pool_usage = 0, 0.0
        self.stats.restarts += 1
        return cause is not None

    def _send(self, request: RequestState, sample: Sample) -> Command:
        """Starts a sample's sequence, or resumes it."""
        # A new id each time, so that a late update for an earlier attempt is ignored.
        group, sample.id = self._group_of[request], next(_ids)
        group.room -= 1
        group.weights = self.weights
        sample.note_version(self.weights.version)
        self._in_engine[sample.id] = request, sample
        submit = request.submit_for(sample, sample.id, group.id)
        if submit.images:
            submit = replace(submit, images=group.without_sent_pixels(submit.images))
        if not isinstance(constraints := submit.constraints, Constraints):
            return submit
        sent = group.sent_constraints
        if constraints.id in sent:
            return replace(submit, constraints=sent[constraints.id])
        is_full = len(sent) == group.max_constraints
        id = sent[constraints.id] = sent.pop(next(iter(sent))) if is_full else len(sent)
        return replace(submit, constraints=replace(constraints, id=id))

    def _withdraw(self, request: RequestState, sample: Sample, tell_engine: bool = True) -> None:
        """Takes a sample out of the engine, if it is there."""
        if sample.id is not None:
            group = self._group_of[request]
            group.room += 1
            self._may_send[group] = None
            del self._in_engine[sample.id]
            if tell_engine:
                self._to_abort.append(sample.id)
            sample.id = None

    def _withdraw_all(self) -> None:
        """Puts all that the engine has back at the head of their groups' queues."""
        for request, sample in reversed(list(self._in_engine.values())):
            self._withdraw(request, sample)
            self._group_of[request].unsent.appendleft((request, sample))
        self._may_send = dict(self.groups)

    def _apply_load(self, load: Load) -> None:
        stats = self.stats
        stats.running, stats.pool_usage = load.running, load.pool_usage
        stats.preemptions += len(load.preempted)
        stats.cache_queries += load.cache_queries
        stats.cache_hits += load.cache_hits
        for _, sample in filter(None, map(self._in_engine.get, load.preempted)):
            sample.preemptions += 1
        for request, sample in filter(None, map(self._in_engine.get, load.admitted)):
            if sample.scheduled_at is None:
                # It was admitted before the step, which began when the last one ended.
                metrics = request.metrics
                sample.scheduled_at = max(self._last_step_at, metrics.arrival_time)
                metrics.first_scheduled_time = metrics.first_scheduled_time or sample.scheduled_at

    def _append_plain_tokens(self, updates: list[Update], now: float) -> list[Update]:
        """A shortcut for `_update`, in a step whose tokens are not streamed yet.

        It takes each update that only adds one token to a sample that also got one in the last
        step, which under load is nearly all of them. Returns the others.
        """
        if self._crashes.suspects or not self._last_step_at:
            return updates
        others, count, in_engine, last_step_at = [], 0, self._in_engine, self._last_step_at
        for update in updates:
            if (sequence := in_engine.get(update.id)) is None:
                continue
            request, sample = sequence
            if (
                len(update.tokens) != 1
                or sample.last_token_at != last_step_at
                or (update.finish or update.drafted or update.scores or request.stops)
            ):
                others.append(update)
                continue
            sample.tokens += update.tokens
            sample.steps += 1
            sample.last_token_at = now
            request.generated_tokens += 1
            request.unsized_tokens += 1
            count += 1
        stats = self.stats
        stats.generation_tokens += count
        stats.decode_steps += count
        stats.inter_token_latency.observe(now - last_step_at, count)
        return others

    def _update(self, request: RequestState, sample: Sample, update: Update, now: float) -> None:
        group, stats = self._group_of[request], self.stats
        if request.cached_tokens is None and sample.index == 0:
            request.cached_tokens = update.cached_tokens
            stats.prompt_tokens += request.submit.prompt_length
        if update.prompt_scores:
            request.add_prompt_scores(update.prompt_scores)
        request.pooled = update.pooled
        if request.beam_search and update.finish in ("stop", "length"):
            return self._update_beam(request, sample, update, now)
        if group.size_limit:
            group.size_limit.add(request, request.unsized_tokens + len(update.tokens))
            request.unsized_tokens = 0
        if request.stops:
            if request.stops.is_slow and self._defers_slow_stops:
                return self._defer(group, request, sample, update)
            sample.find_stop(update)
        self._extend(group, request, sample, update, now)

    def _defer(
        self, group: RequestGroup, request: RequestState, sample: Sample, update: Update
    ) -> None:
        queue = self._unmatched.setdefault(group, deque())
        queue.append((request, sample))
        sample.unmatched.append(update)
        if update.tokens or update.finish:
            self._crashes.clear((request, sample))
        if update.finish:
            self._withdraw(request, sample, tell_engine=False)
        if len(queue) > MAX_UNMATCHED:
            param = "stop_regex" if request.params.stop_regex else "stop"
            raise InvalidRequest(f"{param} takes too long to match for so many samples.", param)

    def _extend(
        self, group: RequestGroup, request: RequestState, sample: Sample, update: Update, now: float
    ) -> None:
        stats = self.stats
        if kept := sample.extend(update):
            request.generated_tokens += kept
            stats.generation_tokens += kept
            stats.decode_steps += 1
            if sample.first_token_at:
                stats.inter_token_latency.observe(now - sample.last_token_at)
            else:
                sample.first_token_at = now
                request.metrics.first_token_time = request.metrics.first_token_time or now
                stats.time_to_first_token.observe(now - request.metrics.arrival_time)
            sample.last_token_at = request.metrics.last_token_time = now
            if self._crashes.suspects:
                self._crashes.clear((request, sample))
        if update.drafted:
            stats.count_draft(update.drafted, min(update.accepted, kept))

        if sample.finish_reason:
            self._retire(request, sample, now, tell_engine=update.finish is None)
        elif update.finish == "error":
            raise (InvalidRequest if update.invalid else RequestFailed)(str(update.error))
        elif (
            update.prompt_scores
            or 0 < kept == len(sample.tokens)  # Its first tokens.
            or (
                not self._holds_deltas
                and sample not in request.changed
                and len(sample.tokens) - sample.streamed >= group.interval
            )
        ):
            self._mark_changed(group, request, sample)

    def _update_beam(
        self, request: RequestState, sample: Sample, update: Update, now: float
    ) -> None:
        """When all beams have answered, starts the next round or finishes the request."""
        search = request.beam_search
        assert search
        self._withdraw(request, sample, tell_engine=False)
        self._crashes.clear((request, sample))
        if not search.record(sample.index, update):
            return
        if not search.done:
            self._group_of[request].unsent += ((request, each) for each in request.samples)
            return
        request.beam_search, results = None, search.results()
        while len(request.samples) > len(results):  # A grammar may allow fewer texts than beams.
            unused = request.samples.pop()
            unused.finish_reason = "stop"
            self._retire(request, unused, now)
        for each, result in zip(request.samples, results, strict=True):
            self._update(request, each, result, now)

    def _retire(
        self, request: RequestState, sample: Sample, now: float, tell_engine: bool = True
    ) -> None:
        """Forgets a sample that has finished, and its request and group if it was their last."""
        group = self._group_of[request]
        self._withdraw(request, sample, tell_engine)
        self._crashes.clear((request, sample))
        self.sequences -= 1
        request.unfinished -= 1
        self.stats.count_finished(request, sample, now)
        self._mark_changed(group, request, sample)
        if not request.unfinished:
            request.metrics.finished_time = now
            del self._group_of[request]
            group.unfinished -= 1
            if not group.unfinished:
                del self.groups[group]
                self._unmatched.pop(group, None)
                if group.sent_constraints or group.sent_images:
                    self._to_release.append(group.id)
                if self._finishing and group in self._finishing:
                    self._finishing.remove(group)
                    if not self._finishing:
                        self._emptied.set_result(None)

    def _mark_changed(self, group: RequestGroup, request: RequestState, sample: Sample) -> None:
        request.changed[sample] = None
        if request.has_output():
            group.with_output[request] = self._with_output[group] = None
