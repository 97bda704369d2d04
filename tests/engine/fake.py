"""A worker with no model. A row's state is a hash of the KV that it reads through the page table.

It may also have a layer with a window, and a recurrent layer whose state is a hash of its history.
So a wrong page or state, a stale slot or a lost copy changes the tokens. `expected` gives the
right ones.
"""

from collections import Counter
from contextlib import nullcontext
from dataclasses import dataclass, field
from random import Random

import torch
from msgspec.structs import astuple, replace

from surefoot.backends.synchronous import FinishedDraws, fill_placeholders
from surefoot.core.batch import PAGE_SIZE, ZERO_STATE, pages_for
from surefoot.core.config import EngineConfig, max_draft_rows, scratch_slots
from surefoot.core.draws import NONE_ALLOWED, NOT_FINITE, Drawn, Ranking, Sampling, Score
from surefoot.core.messages import Constraints, EngineInfo, Submit, Vocabulary
from surefoot.engine.engine import Engine
from surefoot.workers.head_states import own_slots, parent_slots, slots_of
from surefoot.workers.ranks.messages import CopySlots
from surefoot.workers.ranks.page_tables import ReceivedTables
from surefoot.workers.ranks.sharded import Peers
from surefoot.workers.ranks.staged import EarlierStages, StagedRunner
from surefoot.workers.worker import LOGIT_ROWS

VOCAB = 24
EOS = 0
MAX_WINDOW_PAGES = 40
POISON = VOCAB  # A padding id. Rows that have it as their token get logits that are not finite.


def state_after(kv, token):
    return hash((tuple(kv), token))


def read(cache, pages, start):
    kv = []
    for page in pages:
        kv += cache[page * PAGE_SIZE : (page + 1) * PAGE_SIZE]
    return kv[:start]


def favourite(state, last, position, sampling, history, barred, predictable):
    """The fake model and sampler in one. Often, the last token alone decides."""
    mix = hash((state, position, sampling.seed, tuple(history)))
    first = (last * 7 + 3) % VOCAB if mix % 100 < predictable else (mix >> 8) % VOCAB
    for step in range(VOCAB):
        if (first + step) % VOCAB not in barred:
            return (first + step) % VOCAB
    return NONE_ALLOWED


class Clock:
    """Advances by what the fake passes are said to cost."""

    def __init__(self):
        self.now = 0.0

    def __call__(self):
        return self.now


def noisy(cost, seed=0):
    """With jitter, and now and then a stall. Both average out to the same in any run."""
    random = Random(seed)

    def seconds(rows):
        seconds.fair += cost(rows)
        return cost(rows) * random.uniform(0.9, 1.1) * (3 if random.random() < 0.02 else 1)

    seconds.fair = 0.0
    return seconds


class FakeRunner:
    vocab_size = VOCAB + 1
    asynchronous = False

    def __init__(self, config, pages, context, clock, cost, predictable, wrong=0):
        self.context = context
        self.recurrent = False
        self.window = 0
        self.counts = Counter()
        self._scratch = scratch_slots(config)
        self._max_rows = config.max_num_batched_tokens + max_draft_rows(config)
        self._max_logits = max(LOGIT_ROWS, config.speculative_num_draft_tokens or 0)
        self._kv = [None] * (self._scratch.stop + pages * PAGE_SIZE)
        self._window_kv = self._kv + [None] * (MAX_WINDOW_PAGES * PAGE_SIZE)
        self._states = {ZERO_STATE: ()}  # Each holds the last row's state, which hashes the path.
        self._inputs = {}  # What each scratch slot's row started from, and its state.
        self._clock, self._cost = clock, cost
        self._drawn = []
        self.earlier_rows = []  # What the earlier stages of a pipeline have made of this pass.
        self.predictable = predictable
        self.wrong = wrong  # How often, in percent, its ranking misses.

    def launch(self, step):
        batch, drawn, self._drawn = step.batch, self._drawn, []
        if step.earlier_draws:
            assert step.earlier_draws == len(drawn)
            self.counts["overlapped"] += 1
            batch = fill_placeholders(batch, torch.tensor([max(d.token, 0) for d in drawn]))
        self.forward(batch)
        if step.outputs:
            self.project(step.outputs)

    def forward(self, batch):
        self._rows = []
        writers = {}
        written_states = Counter(slot for span in batch for _, slot in span.saves)
        for index, span in enumerate(batch):
            assert span.rows
            kv = read(self._kv, span.pages, span.start)
            if span.window_pages is not None:
                first = max(span.start - self.window + 1, 0)
                kv[first:] = read(self._window_kv, span.window_pages, span.start)[first:]
            if span.saves or (self.recurrent and span.branches and span.state != ZERO_STATE):
                assert all(written_states[slot] == 1 for _, slot in span.saves)
                assert written_states[span.state] == (span.state in dict(span.saves[-1:]).values())
                kv[-1:] = self._states[span.state]
            for count, token in enumerate(span.tokens, 1):
                [slot] = slots_of(span.pages, len(kv), len(kv) + 1)
                assert writers.setdefault(slot, index) == index
                kv.append(self._compute(kv, token, slot))
                if span.window_pages is not None:
                    [slot] = slots_of(span.window_pages, len(kv) - 1, len(kv))
                    assert writers.setdefault(("window", slot), index) == index
                    self._window_kv[slot] = kv[-1]
                self._states |= {slot: (kv[-1],) for after, slot in span.saves if after == count}
            for branch in span.branches:
                *ancestors, slot = branch.slots
                assert slot in self._scratch and slot not in writers
                writers[slot] = index
                path = kv + [self._kv[s] for s in ancestors]
                self._window_kv[slot] = self._compute(path, branch.token, slot)
                self._inputs[slot] = tuple(path[-1:]), (self._kv[slot],)
        assert 0 < len(self._rows) <= self._max_rows
        assert all(rows == self._rows for rows in self.earlier_rows)
        self.counts.update(passes=1, rows=len(self._rows))
        self._clock.now += self._cost(len(self._rows))

    def expect(self, batch, inlet):
        return inlet.expect(self)

    def _compute(self, kv, token, slot):
        assert len(kv) < self.context and None not in kv and 0 <= token < self.vocab_size
        state = self._kv[slot] = state_after(kv, token)
        self._rows.append((state, token))
        return state

    def project(self, rows):
        assert 0 < len(rows) <= self._max_logits or self.asynchronous
        self._logits = [self._rows[row] for row in rows]

    def draw(self, draws):
        answers = []
        for draw in draws:
            state, last = self._logits[draw.row]
            token = NOT_FINITE if last == POISON else self._favourite(draw)
            answers.append(Drawn(token, draw.report and Score(token, state, 1)))
        self._drawn += answers
        return FinishedDraws(answers)

    def score(self, rows, tokens, report):
        return [
            None if self._logits[row][1] == POISON else Score(token, self._logits[row][0], 1)
            for row, token in zip(rows, tokens, strict=True)
        ]

    def rank(self, draws, count):
        rankings = []
        for draw in draws:
            state = self._logits[draw.row][0]
            best = self._favourite(draw)
            if state % 100 < self.wrong:
                best = (state >> 8) % VOCAB
            tokens = [(best + 5 * i) % VOCAB for i in range(min(count, 3))]
            rankings.append(Ranking(tokens, [0.8, 0.1, 0.05][:count]))
        return rankings

    def copy_slots(self, sources, targets, windowed=False):
        cache = self._window_kv if windowed else self._kv
        assert set(sources).isdisjoint(targets)
        self.counts["parts copied"] += sources[0] not in self._scratch
        for source, target in zip(sources, targets, strict=True):
            cache[target] = cache[source]

    def replay(self, replays):
        self.counts["replays"] += 1
        for replay in replays:
            for slot in replay.slots:
                before, after = self._inputs[slot]
                assert self._states[replay.state] == before
                self._states[replay.state] = after

    def _favourite(self, draw):
        barred = set(draw.banned)
        if draw.allowed is not None:
            mask = int.from_bytes(draw.allowed, "little")
            barred.update(token for token in range(VOCAB) if not mask >> token & 1)
        state, last = self._logits[draw.row]
        return favourite(
            state, last, draw.position, draw.sampling, draw.history, barred, self.predictable
        )


class FakeHead(FakeRunner):
    """It checks that the state which each row would read is there, and is the right one."""

    borrows = False

    def __init__(self, kind, target, *arguments):
        super().__init__(*arguments)
        self.stages, self.depth, self.attends = (
            (2, None, True) if kind == "eagle" else (3, 3, False)
        )
        self._target = target
        self._projected = {}  # The state that each drafted slot holds.

    def forward(self, batch):
        depths = {len(branch.slots) for span in batch for branch in span.branches}
        depths |= {0 for span in batch if span.tokens}
        assert len({min(depth, self.stages - 1) for depth in depths}) == 1
        assert self.depth is None or max(depths) < self.depth
        for span in () if self.attends else batch:
            for slot in slots_of(span.pages, 0, span.start if span.tokens else 0):
                self._kv[slot] = self._target._kv[slot]
        super().forward(batch)
        self._slots = own_slots(batch)
        for own, parent in zip(self._slots, parent_slots(batch), strict=True):
            if max(depths):
                assert self._projected[parent] == self._kv[parent]
            elif own != parent and own not in self._scratch:  # Else it is only being timed.
                assert self._target._kv[parent] == self._kv[parent]

    def project(self, rows):
        super().project(rows)
        self._projected |= {self._slots[row]: self._rows[row][0] for row in rows}


class FakeStages:
    """The earlier stages of a pipeline, and the link from them. Each is a whole fake model.

    They run what they are sent at once, on clocks of their own. The last stage must get their rows.
    """

    in_lockstep = waiting = nullcontext

    def __init__(self, runners, clock):
        self._stages = {rank: (runner, ReceivedTables(9)) for rank, runner in runners.items()}
        self._clock = clock
        self._sent = {}  # Of the latest pass: when it left a stage, and each stage's rows.

    def broadcast(self, launch, ranks):
        sent = self._sent
        for rank in reversed(ranks):
            runner, tables = self._stages[rank]
            for update in launch.updates:
                if isinstance(update, CopySlots):
                    runner.copy_slots(*astuple(update))
                else:
                    runner.replay(update)
            runner._clock.now = max(runner._clock.now, sent["at"])
            runner.forward(tables.restore(launch.step.batch, launch.extends))
            sent["at"] = runner._clock.now
            sent["rows"].append(runner._rows)

    def expect(self, last):
        self._sent = sent = {"at": self._clock.now, "rows": []}

        def receive():
            self._clock.now = max(self._clock.now, sent["at"])
            last.earlier_rows = sent["rows"]

        return receive


class FakeWorker:
    def __init__(
        self,
        config,
        cost=lambda rows: 1 + rows / 100,
        draft_cost=lambda rows: 0.02,
        draft_wrong=20,
        predictable=60,
        window=0,
        window_pages=0,
        recurrent=(),  # Of "target" and "draft".
    ):
        pages, context = config.max_total_tokens // PAGE_SIZE, config.max_model_len
        self.clock = Clock()
        self.info = EngineInfo(config, min(context, pages * PAGE_SIZE), VOCAB + 1, pages, "fake")
        self.info = replace(
            self.info,
            window=window,
            window_pages=window and max(window_pages, pages_for(window) + 1),
            states=config.max_mamba_cache_size or 64,
        )
        stages = config.pipeline_parallel_size

        def stage(clock):
            share = cost if stages == 1 else lambda rows: cost(rows) / stages
            runner = FakeRunner(config, pages, context, clock, share, predictable)
            runner.window, runner.recurrent = window, "target" in recurrent
            return runner

        self.target = self.last_stage = stage(self.clock)
        if stages > 1:
            others = FakeStages({rank: stage(Clock()) for rank in range(1, stages)}, self.clock)
            earlier = EarlierStages(range(stages - 1, stages), range(1, stages - 1), others)
            peers = Peers(others, range(0), set())
            self.target = StagedRunner("target", self.last_stage, peers, earlier, config)
        self.draft = self.head = None
        if config.speculation and config.speculative_model:
            length = config.speculative_max_model_len or context
            arguments = config, pages, length, self.clock, draft_cost, predictable, draft_wrong
            if config.speculative_model == "draft":
                self.draft = FakeRunner(*arguments)
                self.draft.recurrent = "draft" in recurrent
            else:
                self.head = FakeHead(config.speculative_model, self.last_stage, *arguments)

    def control(self, order):
        assert not self.target._in_flight, "an order comes between steps"

    def progress(self):
        return self.last_stage.counts["passes"]

    def close(self):
        pass


def fake_engine(worker_options=None, **settings):
    sizes = {"max_model_len": 512, "max_total_tokens": 4096}
    sizes |= {"max_num_seqs": 128, "max_num_batched_tokens": 512}
    config = EngineConfig(model="fake", **sizes | settings)
    worker = FakeWorker(config, **(worker_options or {}))
    engine = Engine(config, worker, worker.clock)
    engine.handle(Vocabulary(VOCAB, [EOS]))
    for runner in filter(None, [worker.last_stage, worker.draft, worker.head]):
        runner.counts.clear()
    return engine, worker


def text(length, seed=0):
    return Random(seed).choices(range(VOCAB), k=length)


def submit(seq_id, tokens, max_tokens=16, **fields):
    defaults = {"request": seq_id, "prompt_length": len(tokens), "sampling": Sampling()}
    if shared := {name: fields.pop(name) for name in fields.keys() & Constraints.__struct_fields__}:
        fields["constraints"] = Constraints(seq_id, **shared)
    return Submit(id=seq_id, tokens=list(tokens), max_tokens=max_tokens, **defaults | fields)


@dataclass
class Answer:
    tokens: list = field(default_factory=list)
    scores: list = field(default_factory=list)
    prompt_scores: list = field(default_factory=list)
    finish: str | None = None

    def add(self, update):
        assert self.finish is None, "an update came after the last"
        self.tokens += update.tokens
        self.scores += update.scores
        self.prompt_scores += update.prompt_scores
        self.finish = update.finish


def run(engine, submits, counts=None):
    """Serve these to the end, and return their answers in order."""
    answers = {each.id: Answer() for each in submits}
    for each in submits:
        engine.handle(each)
    while engine.busy:
        tally(engine.step(), answers, Counter() if counts is None else counts)
    return list(answers.values())


def tally(result, answers, counts):
    load = result.load
    counts.update(steps=1, preemptions=len(load.preempted), cache_hits=load.cache_hits)
    for update in result.updates:
        answers[update.id].add(update)
        counts.update(drafted=update.drafted, accepted=update.accepted)


def expected(request, predictable=60):
    """The answer by a plain loop, with none of the engine's code."""
    answer, kv, tokens = Answer(), [], list(request.tokens)
    constraints = request.constraints or Constraints()
    for position, token in enumerate(tokens):
        if request.prompt_logprobs and request.score_from <= position < request.prompt_length:
            answer.prompt_scores.append(Score(token, kv[-1], 1))
        kv.append(state_after(kv, token))

    while len(output := tokens[request.prompt_length :]) < request.max_tokens:
        barred = set(request.stop_token_ids if len(output) < request.min_tokens else ())
        for *head, last in constraints.bad_words:
            if not head or output[-len(head) :] == head:
                barred.add(last)
        if constraints.allowed_token_ids is not None:
            barred |= set(range(VOCAB)) - set(constraints.allowed_token_ids)
        history = tokens if request.sampling.has_penalties else ()
        token = favourite(
            kv[-1], tokens[-1], len(tokens), request.sampling, history, barred, predictable
        )
        if token < 0 or tokens[-1] == POISON:
            answer.finish = "error"
            return answer
        answer.tokens.append(token)
        if request.logprobs:
            answer.scores.append(Score(token, kv[-1], 1))
        if token in request.stop_token_ids:
            answer.finish = "stop"
            return answer
        tokens.append(token)
        kv.append(state_after(kv, token))
    answer.finish = "length"
    return answer
