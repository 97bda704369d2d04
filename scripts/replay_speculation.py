"""Judges speculation's controller on a simulated clock, with recorded answers and pass times.

    python scripts/replay_speculation.py record TARGET PROMPTS.jsonl answers.json --draft DRAFT
    python scripts/replay_speculation.py time TARGET times.json
    python scripts/replay_speculation.py time DRAFT draft-times.json --quantization int8
    python scripts/replay_speculation.py replay answers.json times.json draft-times.json

For a self-draft, name no DRAFT, time the target with `--self-draft`, and replay with that flag.

The replay runs the real engine on a worker that looks its results up. It takes seconds and repeats
exactly, so it shows changes of 1% that a benchmark's noise would hide. Only the answers' own rows
are recorded: the row of a wrong guess gets the candidates of the last recorded row with its token.
"""

import argparse
import math
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from random import Random
from statistics import geometric_mean
from typing import Any

import msgspec
import numpy as np

from surefoot.core.batch import PAGE_SIZE, Batch, Span
from surefoot.core.config import EngineConfig
from surefoot.core.draws import Draw, Drawn, Ranking, Sampling
from surefoot.core.messages import EngineInfo, Vocabulary
from surefoot.engine.engine import Engine
from surefoot.speculation.proposers.base import Proposer
from surefoot.workers.start import open_worker

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.engine import fake

CONTEXT = 512
VOCAB = 1 << 18
TIMED_ROWS = (1, 2, 3, 4, 5, 6, 8, 12, 16, 24, 32, 64)
NODE_SECONDS = 60e-6  # Python's time for a node of a tree, about as measured with cold caches.


class Answer(msgspec.Struct):
    prompt: list[int]
    temperature: float
    tokens: list[int] = []
    target: list[Ranking] = []  # Each model's candidates for each of `tokens`.
    draft: list[Ranking] = []


class Times(msgspec.Struct):
    """Seconds, for each of `TIMED_ROWS`."""

    layers: list[float]
    logits: list[float]


def record(args: argparse.Namespace) -> None:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(args.target)
    lines = Random(0).sample(args.prompts.read_bytes().splitlines(), args.answers)
    answers = []
    for line in lines:
        words = msgspec.json.decode(line)["turns"][0].split(" ")[: args.prompt_words]
        chat = [{"role": "user", "content": " ".join(words)}]
        text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
        answers.append(Answer(tokenizer.encode(text), args.temperature))
    sizes: dict[str, Any] = {"max_model_len": CONTEXT, "max_total_tokens": CONTEXT * len(answers)}
    drafter = {"speculative_model": args.draft} if args.draft else {"self_draft": True}
    worker = open_worker(EngineConfig(model=args.target, **drafter, **sizes))
    target, draft, pages = worker.target, worker.draft, CONTEXT // PAGE_SIZE
    assert draft
    tables = [list(range(i * pages, (i + 1) * pages)) for i in range(len(answers))]
    for runner in (target, draft) if args.draft else (target,):
        for table, answer in zip(tables, answers, strict=True):
            runner.forward([Span(table, 0, answer.prompt[:-1])])
    for _ in range(args.tokens):
        texts = [answer.prompt + answer.tokens for answer in answers]
        batch = [Span(table, len(t) - 1, t[-1:]) for table, t in zip(tables, texts, strict=True)]
        draws = [
            Draw(i, len(text), Sampling(temperature=args.temperature, seed=i), target.vocab_size)
            for i, text in enumerate(texts)
        ]
        draft.forward(batch)  # A self-draft's KV is overwritten by the target's.
        draft.project(range(len(batch)))
        guesses = draft.rank(draws, 10)
        target.forward(batch)
        target.project(range(len(batch)))
        plain = [msgspec.structs.replace(draw, sampling=Sampling()) for draw in draws]
        results = answers, target.draw(draws).result(), target.rank(plain, 8), guesses
        for answer, drawn, ranking, guess in zip(*results, strict=True):
            answer.tokens.append(drawn.token)
            answer.target.append(ranking)
            answer.draft.append(guess)
    for answer in answers:
        if tokenizer.eos_token_id in answer.tokens:
            del answer.tokens[answer.tokens.index(tokenizer.eos_token_id) + 1 :]
    args.output.write_bytes(msgspec.json.encode(answers))


def time_passes(args: argparse.Namespace) -> None:
    settings = {"quantization": args.quantization, "self_draft": args.self_draft}
    worker = open_worker(EngineConfig(model=args.model, max_total_tokens=CONTEXT, **settings))
    runner = worker.draft or worker.target
    pages = list(range(CONTEXT // PAGE_SIZE))
    seconds = np.empty((3, 2, len(TIMED_ROWS)))
    for trial in seconds:
        for column, rows in enumerate(TIMED_ROWS):
            started = time.perf_counter()
            # Spans of one token, since a longer chain leaves part of its work to `project`.
            runner.forward([Span(pages, 96 + row, [row]) for row in range(rows)])
            middle = time.perf_counter()
            runner.project(range(rows))
            trial[:, column] = middle - started, time.perf_counter() - middle
    args.output.write_bytes(msgspec.json.encode(Times(*seconds.min(axis=0).tolist())))


class Clock(Proposer):
    """Simulated time, which is noisy. As a proposer, it charges Python's time for each node."""

    def __init__(self, seed: int) -> None:
        self.now = self.without_noise = 0.0
        self._random = Random(seed)
        self._log_pace = 0.0

    def __call__(self) -> float:
        return self.now

    def spend(self, seconds: float) -> None:
        """With 8% of jitter, a pace that drifts by 10%, and a stall in one pass of 100."""
        random = self._random
        self._log_pace = 0.995 * self._log_pace + random.gauss(0, 0.01)
        stall = 3 if random.random() < 0.01 else 1
        self.now += seconds * stall * math.exp(self._log_pace + random.gauss(0, 0.08))
        self.without_noise += seconds

    def offer(self, node: object) -> list[Any]:
        self.now += NODE_SECONDS
        self.without_noise += NODE_SECONDS
        return []


class RecordedRunner:
    """A draw's seed is the number of its answer."""

    vocab_size, context, asynchronous, recurrent = VOCAB, CONTEXT, False, False

    def __init__(self, answers: list[Answer], role: str, times: Times, clock: Clock) -> None:
        self._answers, self._role, self._times, self._clock = answers, role, times, clock
        self._by_last_token: dict[int, Ranking] = {}
        self._by_path: dict[tuple[int, ...], Ranking] = {}  # By a row's last three tokens.
        for answer in answers:
            text = answer.prompt[-3:] + answer.tokens
            for i, ranking in enumerate(getattr(answer, role)[: len(answer.tokens)]):
                self._by_path[tuple(text[i : i + 3])] = ranking
        self._tokens: dict[int, int] = {}  # By KV slot.

    def launch(self, step: Any) -> None:
        self.forward(step.batch)
        if step.outputs:
            self.project(step.outputs)

    def forward(self, batch: Batch) -> None:
        self._rows: list[tuple[int, ...]] = []
        for span in batch:
            positions = range(max(span.start - 3, 0), span.start + len(span.tokens))
            slots = [span.pages[p // PAGE_SIZE] * PAGE_SIZE + p % PAGE_SIZE for p in positions]
            first = len(slots) - len(span.tokens)
            self._tokens.update(zip(slots[first:], span.tokens, strict=True))
            paths = [slots[max(i - 2, 0) : i + 1] for i in range(first, len(slots))]
            for branch in span.branches:
                self._tokens[branch.slots[-1]] = branch.token
                paths.append([*slots, *branch.slots][-3:])
            self._rows += [tuple([self._tokens.get(s, 0) for s in path]) for path in paths]
        self._spend(self._times.layers, len(self._rows))

    def project(self, rows: Sequence[int]) -> None:
        self._logits = [self._rows[row] for row in rows]
        self._spend(self._times.logits, len(rows))

    def draw(self, draws: Sequence[Draw]) -> Any:
        answers = [self._answers[draw.sampling.seed] for draw in draws]
        pairs = zip(answers, draws, strict=True)
        return fake.FinishedDraws([Drawn(a.tokens[d.position - len(a.prompt)]) for a, d in pairs])

    def rank(self, draws: Sequence[Draw], count: int) -> list[Ranking]:
        rankings = [self._ranking(draw) for draw in draws]
        return [Ranking(ranking.tokens[:count], ranking.chances[:count]) for ranking in rankings]

    def copy_slots(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        self._tokens.update(zip(targets, [self._tokens.get(s, 0) for s in sources], strict=True))

    def _ranking(self, draw: Draw) -> Ranking:
        path, answer = self._logits[draw.row], self._answers[draw.sampling.seed]
        if self._role == "draft":  # With the noise of this position, whatever the path.
            index = min(max(draw.position - len(answer.prompt), 0), len(answer.tokens) - 1)
            return answer.draft[index]
        if ranking := self._by_path.get(path):
            self._by_last_token[path[-1]] = ranking
        return self._by_last_token.get(path[-1], Ranking([], []))

    def _spend(self, table: list[float], rows: int) -> None:
        beyond = max(rows - TIMED_ROWS[-1], 0) * table[-1] / TIMED_ROWS[-1]
        self._clock.spend(float(np.interp(rows, TIMED_ROWS, table)) + beyond)


def serve(
    answers: list[Answer], times: list[Times], streams: int, rounds: int, seed: int, **settings: Any
) -> float:
    """The seconds for `rounds` batches of `streams` answers. `times` may include a draft's."""
    sizes: dict[str, Any] = {"max_num_seqs": 128, "max_num_batched_tokens": 512}
    config = EngineConfig(model="", max_total_tokens=128 * CONTEXT, **sizes, **settings)
    clock = Clock(seed)
    runners = [RecordedRunner(answers, *each, clock) for each in zip(("target", "draft"), times)]  # noqa: B905
    worker: Any = argparse.Namespace(
        info=EngineInfo(config, CONTEXT, VOCAB, 128 * CONTEXT // PAGE_SIZE, ""),
        target=runners[0],
        draft=runners[1] if len(runners) > 1 else None,
        head=None,
    )
    engine = Engine(config, worker, clock)
    engine.speculator.proposers.append(clock)
    engine.handle(Vocabulary(VOCAB, []))
    clock.without_noise = 0.0
    order = Random(seed).sample(range(len(answers)), len(answers))
    for first in range(0, rounds * streams, streams):
        requests = []
        for i in range(first, first + streams):
            # An answer that is used again has a new salt, so nothing is known of it.
            repeat, number = i // len(order), order[i % len(order)]
            answer = answers[number]
            sampling = Sampling(temperature=answer.temperature, seed=number)
            fields = {"sampling": sampling, "cache_salt": str(repeat)}
            requests.append(fake.submit(i, answer.prompt, len(answer.tokens), **fields))
        fake.run(engine, requests)
    return clock.without_noise


def replay(args: argparse.Namespace) -> None:
    answers = msgspec.json.decode(args.answers.read_bytes(), type=list[Answer])
    times = [msgspec.json.decode(path.read_bytes(), type=Times) for path in args.times]
    for streams in args.streams:
        load = streams, args.rounds
        ratios = [
            serve(answers, times[:1], *load, seed, speculation=False)
            / serve(answers, times, *load, seed, self_draft=args.self_draft)
            for seed in range(args.seeds)
        ]
        spread = f"{min(ratios):.3f} to {max(ratios):.3f}"
        print(f"{streams:3} streams: {geometric_mean(ratios):.3f} ({spread}) times no speculation")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    commands = parser.add_subparsers(required=True)

    command = commands.add_parser("record", help="record both models' candidates along answers")
    command.set_defaults(run=record)
    command.add_argument("target")
    command.add_argument("prompts", type=Path, help="in Spec-Bench's format")
    command.add_argument("output", type=Path)
    command.add_argument("--draft")
    command.add_argument("--answers", type=int, default=24)
    command.add_argument("--prompt-words", type=int, default=48)
    command.add_argument("--tokens", type=int, default=96)
    command.add_argument("--temperature", type=float, default=0.0)

    command = commands.add_parser("time", help="time a model's passes, on an idle machine")
    command.set_defaults(run=time_passes)
    command.add_argument("model")
    command.add_argument("output", type=Path)
    command.add_argument("--quantization", choices=["int8", "int4"])
    command.add_argument("--self-draft", action="store_true")

    command = commands.add_parser("replay", help="print the speedup over no speculation")
    command.set_defaults(run=replay)
    command.add_argument("answers", type=Path)
    command.add_argument("times", type=Path, nargs="+", help="the target's, and then a draft's")
    command.add_argument("--streams", type=int, nargs="+", default=[1, 4, 16, 64])
    command.add_argument("--self-draft", action="store_true")
    command.add_argument("--rounds", type=int, default=5)
    command.add_argument("--seeds", type=int, default=3)

    args = parser.parse_args()
    args.run(args)


if __name__ == "__main__":
    main()
