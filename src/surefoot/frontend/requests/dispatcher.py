"""Decides which sequences to send to which engine, and applies the results to their requests.

It does no I/O and takes no lock. `InlineEngine` drives it in a loop, and `Supervisor` from threads.
"""

import copy
import itertools
import logging
import time
from collections import Counter, defaultdict, deque
from collections.abc import Iterable
from concurrent.futures import Future

from surefoot.core.errors import InvalidRequest, RequestFailed, SurefootError
from surefoot.core.messages import Command, EngineInfo, Load, StepResult, Update
from surefoot.core.orders import FlushCache, Reload
from surefoot.frontend.control.queue import OrderQueue
from surefoot.frontend.replicas.replica import Replica, State
from surefoot.frontend.replicas.router import Router
from surefoot.frontend.requests.group import RequestGroup, WeightsId
from surefoot.frontend.requests.sample import Sample
from surefoot.frontend.requests.state import RequestState
from surefoot.frontend.requests.stats import Stats
from surefoot.frontend.supervision.crashes import CrashNote, CrashTracker

logger = logging.getLogger(__name__)

_MAX_UNSIZED = 64  # Tokens that a request may gain before its `SizeLimit` hears of them.
MAX_UNMATCHED = 2**17  # Updates of one group that wait to be searched for a stop.

_ids = itertools.count()


class Dispatcher:
    """`admit` a group, send each engine what `take_commands` returns, and `apply` its results."""

    def __init__(self, replicas: int = 1, defers_slow_stops: bool = False) -> None:
        """If it defers them, a `StopMatcher` must take them from `next_unmatched`."""
        self.replicas = [Replica(index) for index in range(replicas)]
        self.orders = OrderQueue()
        self.weights = WeightsId()
        self.groups: dict[RequestGroup, None] = {}  # The unfinished, oldest first.
        self.sequences = 0  # Unfinished.
        self._group_of: dict[RequestState, RequestGroup] = {}  # Of each unfinished request.
        self._router = Router() if replicas > 1 else None
        self._crashes: CrashTracker[tuple[RequestState, Sample]] = CrashTracker()
        self._may_send: dict[RequestGroup, None] = {}  # Groups that may have sequences to send.
        self._with_output: defaultdict[RequestGroup, int] = defaultdict(int)
        self._urgent: set[RequestGroup] = set()
        self._defers_slow_stops = defers_slow_stops
        # One entry for each update that has yet to be searched for stops. Groups take turns.
        self._unmatched: dict[RequestGroup, deque[tuple[RequestState, Sample]]] = {}
        # While sequences are held back: the groups that may yet finish, and who waits for that.
        self._finishing: set[RequestGroup] | None = None
        self._emptied: Future[None] = Future()

    @property
    def has_unmatched(self) -> bool:
        return bool(self._unmatched)

    def expects_results(self, replica: Replica) -> bool:
        return bool(replica.sequences) or self.orders.awaits(replica.index)

    def has_commands(self, replica: Replica) -> bool:
        return bool(replica.commands) or self.orders.has_next(replica.index)

    def stats(self, replica: Replica) -> Stats:
        """A copy. The sequences that no replica has yet count as waiting for the first."""
        stats = copy.deepcopy(replica.stats)
        stats.serving = int(replica.state is State.SERVING)
        stats.running = min(stats.running, len(replica.sequences))
        stats.waiting = len(replica.sequences) - stats.running
        if replica.index == 0:
            stats.waiting += self.sequences - sum(len(each.sequences) for each in self.replicas)
        return stats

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
        """Until `release`, no new group starts. The future is done when no engine has one left.

        Groups that are not let finish are taken out of the engines, and go on after the release.
        """
        self._finishing = set(self.groups if lets_finish and self._finishing is None else ())
        self._emptied = Future()
        if not self._finishing:
            for replica in self.replicas:
                self._withdraw_all(replica)
            self._emptied.set_result(None)
        return self._emptied

    def release(self) -> None:
        self._finishing, self._may_send = None, dict(self.groups)

    def dispatch(self) -> None:
        """Gives the replicas whatever sequences can be sent."""
        if not self._may_send or self._finishing == set():
            return
        if not (replicas := self._open_replicas()):
            return
        groups, finishing, self._may_send = self._may_send, self._finishing, {}
        for group in groups:
            isolated = []  # They wait for their turn in `_open_replicas`.
            while group.unsent and group.room > 0 and (finishing is None or group in finishing):
                request, sample = sequence = group.unsent.popleft()
                if not request.awaits(sample):
                    continue
                if self._crashes.must_run_alone(sequence):
                    isolated.append(sequence)
                else:
                    self._send(request, sample, replicas)
            if isolated:
                group.unsent.extendleft(reversed(isolated))
                self._may_send[group] = None

    def take_commands(self, replica: Replica) -> list[Command]:
        """What its engine has yet to be told. An order comes last."""
        self.dispatch()
        commands, replica.commands = replica.commands, []
        if order := self.orders.take(replica.index):
            commands.append(order)
            if isinstance(order, FlushCache | Reload):
                replica.prefixes.clear()
        return commands

    def take_groups_with_output(self) -> tuple[dict[RequestGroup, int], set[RequestGroup]]:
        """How many outputs each has gained since the last call, and which have a first or last."""
        taken = self._with_output, self._urgent
        self._with_output, self._urgent = defaultdict(int), set()
        return taken

    def apply(self, replica: Replica, result: StepResult, ended: float | None = None) -> None:
        """Gives a step's tokens to their samples. `ended` is when it ended, if not just now."""
        now, stats = ended or time.time(), replica.stats
        tokens_before = stats.prompt_tokens + stats.generation_tokens
        self._apply_load(replica, result.load)
        self._apply_updates(replica, result.updates, now)
        replica.last_step_at = now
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

    def join(self, replica: Replica, info: EngineInfo) -> None:
        """The replica has a new engine."""
        replica.start(info)
        self.orders.join(replica.index, info)

    def recover(self, replica: Replica, note: CrashNote | None) -> bool:
        """After a crash, queues the replica's sequences again, for the others or its next engine.

        Returns whether a request was found to be the cause. That one fails.
        """
        in_order = self.orders.awaits(replica.index) and not note  # Then no sequence is to blame.
        replica.state = State.STARTING
        self.orders.leave(replica.index)
        if cause := None if in_order else self._crashes.record_crash(replica.sequences, note):
            logger.error("A request crashed the engine each time it ran, and has been failed.")
            error = RequestFailed("This request crashed the engine each time that it ran alone.")
            self.abort([cause[0]], error)
        self._withdraw_all(replica)
        replica.stats.running, replica.stats.pool_usage = 0, 0.0
        replica.stats.restarts += 1
        return cause is not None

    def evacuate(self, replica: Replica) -> bool:
        """Moves the sequences of a replica that has stalled, if another can take them."""
        if not any(self._takes_sequences(each) for each in self.replicas if each is not replica):
            return False
        # One of them may be the cause. It must not go on to stall every replica.
        if any(map(self._crashes.must_run_alone, replica.sequences.values())):
            return False
        self._crashes.record_crash(replica.sequences, None)
        replica.state = State.STALLED
        self._withdraw_all(replica)
        return True

    def _takes_sequences(self, replica: Replica) -> bool:
        return replica.state is State.SERVING and self.orders.is_current(replica.index)

    def _open_replicas(self) -> list[Replica]:
        """Those that take any sequence. A suspect that is due to run alone is first given one."""
        replicas = list(filter(self._takes_sequences, self.replicas))
        if not (replicas and (isolated := self._crashes.isolated())):
            return replicas
        request, sample = isolated
        if sample.id is None:
            # It may crash its replica, so it does not get the last while another is on its way.
            coming = (State.STARTING, State.STALLED)
            if len(replicas) == 1 and any(each.state in coming for each in self.replicas):
                return replicas
            self._withdraw_all(emptiest := min(replicas, key=lambda each: each.load))
            self._send(request, sample, [emptiest])
        return [each for each in replicas if each.index != sample.replica]

    def _send(self, request: RequestState, sample: Sample, replicas: list[Replica]) -> None:
        """Starts a sample's sequence on one of `replicas`, or resumes it."""
        # A new id each time, so that a late update for an earlier attempt is ignored.
        group, sample.id = self._group_of[request], next(_ids)
        group.room -= 1
        group.weights = self.weights
        sample.note_version(self.weights.version)
        replica, submit = replicas[0], request.submit_for(sample, sample.id, group.id)
        if self._router:
            replica, cached = self._router.route(request, replicas)
            replica.add_unread(sample.id, len(submit.tokens) - cached)
        sample.replica, replica.sequences[sample.id] = replica.index, (request, sample)
        replica.submit(submit, group)

    def _withdraw(self, request: RequestState, sample: Sample, tell_engine: bool = True) -> None:
        """Takes a sample out of its engine, if it is in one."""
        if sample.id is not None:
            group, replica = self._group_of[request], self.replicas[sample.replica]
            group.room += 1
            self._may_send[group] = None
            del replica.sequences[sample.id]
            replica.drop_unread(sample.id)
            if tell_engine:
                replica.abort(sample.id)
            sample.id = None

    def _withdraw_all(self, replica: Replica) -> None:
        """Puts all that the replica has back at the head of their groups' queues."""
        for request, sample in reversed(list(replica.sequences.values())):
            self._withdraw(request, sample)
            self._group_of[request].unsent.appendleft((request, sample))
        self._may_send = dict(self.groups)

    def _apply_load(self, replica: Replica, load: Load) -> None:
        stats = replica.stats
        stats.running, stats.pool_usage = load.running, load.pool_usage
        stats.preemptions += len(load.preempted)
        stats.cache_queries += load.cache_queries
        stats.cache_hits += load.cache_hits
        for _, sample in filter(None, map(replica.sequences.get, load.preempted)):
            sample.preemptions += 1
        for request, sample in filter(None, map(replica.sequences.get, load.admitted)):
            if sample.scheduled_at is None:
                # It was admitted before the step, which began when the last one ended.
                metrics = request.metrics
                sample.scheduled_at = max(replica.last_step_at, metrics.arrival_time)
                metrics.first_scheduled_time = metrics.first_scheduled_time or sample.scheduled_at

    def _apply_updates(self, replica: Replica, updates: list[Update], now: float) -> None:
        """Nearly all add one token in mid-answer, and take a shortcut that makes no Python call."""
        sequences, unread, stats = replica.sequences, replica.unread, replica.stats
        has_suspects, previous_times = bool(self._crashes.suspects), []
        for update in updates:
            if (sequence := sequences.get(update.id)) is None:  # It has been aborted since.
                continue
            request, sample = sequence
            tokens = update.tokens
            if update.id in unread and tokens:
                replica.drop_unread(update.id)
            try:
                if (
                    (len(tokens) != 1 or not sample.last_token_at or has_suspects)
                    or (update.finish or update.drafted or update.scores)
                    or request.unsized_tokens >= _MAX_UNSIZED
                    or (request.stops and not (sample.finder and sample.finder.try_pass(tokens[0])))
                ):
                    self._update(request, sample, update, now)
                    continue
            except Exception as error:
                self.fail(request, error)
                continue
            sample.tokens += tokens
            sample.steps += 1
            previous_times.append(sample.last_token_at)
            sample.last_token_at = request.metrics.last_token_time = now
            request.generated_tokens += 1
            request.unsized_tokens += 1
            if sample not in request.changed:
                self._mark_delta(request, sample)
        stats.generation_tokens += len(previous_times)
        stats.decode_steps += len(previous_times)
        for previous, count in Counter(previous_times).items():
            stats.inter_token_latency.observe(now - previous, count)

    def _update(self, request: RequestState, sample: Sample, update: Update, now: float) -> None:
        group, stats = self._group_of[request], self.replicas[sample.replica].stats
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
        stats = self.replicas[sample.replica].stats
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
        elif update.prompt_scores or 0 < kept == len(sample.tokens):  # Its first tokens.
            self._mark_changed(group, request, sample)
        elif sample not in request.changed:
            self._mark_delta(request, sample)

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
        group, replica = self._group_of[request], self.replicas[sample.replica]
        if self._router and sample.tokens:
            self._router.note_output(request, sample, replica)
        self._withdraw(request, sample, tell_engine)
        self._crashes.clear((request, sample))
        self.sequences -= 1
        request.unfinished -= 1
        replica.stats.count_finished(request, sample, now)
        self._mark_changed(group, request, sample)
        if not request.unfinished:
            request.metrics.finished_time = now
            del self._group_of[request]
            group.unfinished -= 1
            if not group.unfinished:
                del self.groups[group]
                self._unmatched.pop(group, None)
                for each in self.replicas:
                    each.release(group)
                if self._finishing and group in self._finishing:
                    self._finishing.remove(group)
                    if not self._finishing:
                        self._emptied.set_result(None)

    def _mark_delta(self, request: RequestState, sample: Sample) -> None:
        group = self._group_of[request]
        if len(sample.tokens) - sample.streamed >= group.interval:
            self._mark_changed(group, request, sample, is_urgent=False)

    def _mark_changed(
        self, group: RequestGroup, request: RequestState, sample: Sample, is_urgent: bool = True
    ) -> None:
        request.changed[sample] = None
        if request.has_output():
            group.with_output[request] = None
            self._with_output[group] += 1
            if is_urgent:
                self._urgent.add(group)
