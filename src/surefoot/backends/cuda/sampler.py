"""Draws and logprobs. The requests go to the device in one packet, and the answers come back in
one transfer, for which only `result` waits."""

import math
import struct
from array import array
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from triton import cdiv, next_power_of_2

from surefoot.backends.cuda.device import Device
from surefoot.backends.cuda.kernels import logprobs
from surefoot.backends.cuda.kernels import sampler as kernels
from surefoot.core.draws import Draw, Drawn, Ranking, Report, Score

_WARPS = 8
_LARGEST = 1e30  # Settings are clamped to this, so that they fit float32.
_SETTINGS = struct.Struct("2Q6d")
_RULES = struct.Struct("8i3f")  # The words of a draw from MASKED on.

Words = NDArray[np.int32]


class QueuedDraws:
    """`surefoot.core.draws.PendingDraws` describes it."""

    def __init__(self, tokens: Tensor, read: Callable[[], list[Drawn]]) -> None:
        self.tokens = tokens
        self._read = read
        self._result: list[Drawn] | None = None

    def result(self) -> list[Drawn]:
        if self._result is None:
            self._result = self._read()
        return self._result


def draw(device: Device, logits: Tensor, draws: Sequence[Draw]) -> QueuedDraws:
    packet, count, reports = _Packet(logits, draws), len(draws), []
    for index, one in enumerate(draws):
        if report := one.report:
            processed = report.mode.startswith("processed")
            query = packet.query(index if processed else one.row, report, processed, draw=index)
            reports.append((index, report, query))
    answers = packet.launch(device)
    download = device.download(answers)

    def read() -> list[Drawn]:
        words = download()
        drawn = list(map(Drawn, words[:count].tolist()))
        for index, report, query in reports:
            if (token := drawn[index].token) >= 0:
                offset = words.view(np.float32)[count + index] if query.processed else 0.0
                drawn[index] = Drawn(token, _read(words, query).score(token, report, offset))
        return drawn

    return QueuedDraws(answers[:count], read)


def score(
    device: Device, logits: Tensor, rows: Sequence[int], tokens: Sequence[int], report: Report
) -> list[Score | None]:
    packet = _Packet(logits, [])
    queries = [packet.query(r, report, token=t) for r, t in zip(rows, tokens, strict=True)]
    words = device.download(packet.launch(device))()
    answers = ((_read(words, query), query.token) for query in queries)
    return [answer.score(token, report) if answer.finite else None for answer, token in answers]


def rank(device: Device, logits: Tensor, draws: Sequence[Draw], count: int) -> list[Ranking]:
    packet, report = _Packet(logits, draws, ranking=True), Report(count)
    queries = [packet.query(i, report, processed=True, draw=i) for i in range(len(draws))]
    words = device.download(packet.launch(device))()

    rankings = []
    for query in queries:
        answer = _read(words, query)
        kept = len(answer.top_tokens) if words[query.draw] >= 0 else 0
        chances = [math.exp(v - answer.peak - answer.log_mass) for v in answer.top_values[:kept]]
        rankings.append(Ranking(answer.top_tokens[:kept], chances))
    return rankings


class _Query(NamedTuple):
    """Asks for a row's logprobs. `kernels.logprobs` describes the words."""

    processed: bool
    row: int
    draw: int
    token: int
    top: int
    asked_at: int
    asked: int
    answer_at: int


class _Answer(NamedTuple):
    finite: bool
    rank: int
    peak: float
    log_mass: float  # Of exp(value - peak).
    value: float
    top_tokens: list[int]
    top_values: list[float]
    asked: list[float]

    def score(self, token: int, report: Report, offset: float = 0.0) -> Score:
        """`offset` is what was subtracted from every value."""
        values = np.array([self.value, *self.top_values, *self.asked], np.float32)
        if report.mode.endswith("logprobs"):
            values = values - np.float32(self.peak) - np.float32(self.log_mass)
        else:
            values += np.float32(offset)
        own, *rest = values.tolist()
        count = len(self.top_tokens)
        return Score(token, own, self.rank, self.top_tokens, rest[:count], rest[count:])


def _read(words: Words, query: _Query) -> _Answer:
    head, top, own = logprobs.ANSWER_WORDS.value, query.top, words[query.answer_at :]
    finite, rank, *_ = own[:head].tolist()
    peak, log_mass, value = own[logprobs.PEAK.value : head].view(np.float32).tolist()
    floats = own[head + top : head + 2 * top + query.asked].view(np.float32).tolist()
    top_values = [each for each in floats[:top] if each > -math.inf]
    top_tokens = own[head : head + len(top_values)].tolist()
    return _Answer(bool(finite), rank, peak, log_mass, value, top_tokens, top_values, floats[top:])


class _Packet:
    """One upload: the draws, their masks, biases and histories, and then the logprob queries.

    The answers begin with two words for each draw. A ranking keeps the noise in its row's copy, and
    ignores min_p, top_k or top_p.
    """

    def __init__(self, logits: Tensor, draws: Sequence[Draw], ranking: bool = False) -> None:
        assert logits.is_contiguous()
        self._logits, self._size = logits, logits.shape[-1]
        self._draws = np.zeros((len(draws), kernels.DRAW_WORDS.value), np.int32)
        self._lists = array("i")
        self._queries: list[_Query] = []
        self._answer_words = 2 * len(draws)
        self._samples = self._truncates = False
        if draws:
            self._add_draws(draws, ranking)

    def query(
        self, row: int, report: Report, processed: bool = False, draw: int = -1, token: int = 0
    ) -> _Query:
        assert processed or 0 <= row < len(self._logits)
        top, asked = min(max(report.top, 0), self._size), array("i", report.token_ids)
        at = self._append(asked.tobytes())
        query = _Query(processed, row, draw, token, top, at, len(asked), self._answer_words)
        self._queries.append(query)
        self._answer_words += logprobs.ANSWER_WORDS.value + 2 * top + len(asked)
        return query

    def launch(self, device: Device) -> Tensor:
        """Returns the answers, which are on the device."""
        answers = device.empty(self._answer_words, dtype=torch.int32)
        if not self._answer_words:
            return answers
        logits, size, draws, queries = self._logits, self._size, len(self._draws), self._queries
        parts = self._draws.ravel(), self._lists, np.array(queries, np.int32).ravel()
        packet, chunks = device.upload(np.concatenate(parts)), cdiv(size, kernels.CHUNK.value)
        launch = partial(device.launch, num_warps=_WARPS)
        joining = partial(launch, CHUNKS=max(2, next_power_of_2(chunks)))

        copies = logits
        if draws:
            copies, grid = device.empty(draws, size), (draws, chunks)
            rows = packet, copies, device.empty(*grid, kernels.CHUNK_WORDS.value), size
            scratch = device.empty(draws, size)  # For the penalties' marks, and then shortlists.
            launch(kernels.apply_rules, grid, logits, scratch.view(torch.int32), *rows)
            if self._truncates:
                joining(kernels.histogram, grid, *rows)
                joining(kernels.shortlist, grid, scratch, *rows)
                joining(kernels.truncate, [draws], scratch, *rows)
            if self._samples:
                joining(kernels.add_noise, grid, scratch, *rows)
            joining(kernels.pick_tokens, [draws], answers, *rows)
        if queries:
            stats = device.empty(len(queries), chunks, logprobs.CHUNK_WORDS.value)
            at = self._draws.size + len(self._lists)
            arguments = logits, copies, packet, at, answers, stats, size
            launch(logprobs.logprob_stats, (len(queries), chunks), *arguments)
            joining(logprobs.finish_logprobs, [len(queries)], *arguments)
        return answers

    def _add_draws(self, draws: Sequence[Draw], ranking: bool) -> None:
        """A draw without a mask, biases or penalties costs one `pack`. The rest is by column."""
        packed, pack, size = [], _SETTINGS.pack, self._size
        for index, one in enumerate(draws):
            s = one.sampling
            packed.append(
                pack(
                    s.seed,
                    one.position,
                    one.row,
                    one.vocab_size,
                    s.top_k or size,
                    s.temperature,
                    s.min_p,
                    s.top_p,
                )
            )
            # `has_penalties`, without the call.
            penalized = s.repetition_penalty != 1 or s.frequency_penalty or s.presence_penalty
            if penalized or s.logit_bias or one.banned or one.allowed is not None:
                self._draws[index, kernels.MASKED.value :] = self._rules(one)
        table = np.frombuffer(b"".join(packed), np.uint64).reshape(len(draws), -1)
        keys = _mix(_mix(table[:, 0] + np.uint64(0x9E3779B97F4A7C15)) + table[:, 1])
        rows, vocab_sizes, top_k, temperature, min_p, top_p = table[:, 2:].view(np.float64).T
        assert rows.min() >= 0 and rows.max() < len(self._logits)
        if ranking:
            top_k, min_p, top_p = np.full((3, len(draws)), [[size], [0.0], [1.0]])

        words, floats = self._draws.T, self._draws.view(np.float32).T
        words[kernels.ROW.value], words[kernels.KEEP_NOISE.value] = rows, ranking
        words[kernels.VOCAB_SIZE.value] = np.minimum(vocab_sizes, size)
        words[kernels.TOP_K.value] = np.minimum(top_k, size)
        words[kernels.KEY_LOW.value], words[kernels.KEY_HIGH.value] = keys, keys >> np.uint64(32)
        floats[kernels.TEMPERATURE.value] = np.minimum(temperature, _LARGEST)
        floats[kernels.TOP_P.value] = np.minimum(top_p, 1)
        with np.errstate(divide="ignore"):
            floats[kernels.LOG_MIN_P.value] = np.log(np.minimum(min_p, 1))
        self._samples = bool(temperature.any())
        self._truncates = bool(((temperature > 0) & ((top_k < size) | (top_p < 1))).any())

    def _rules(self, draw: Draw) -> Words:
        sampling, mask = draw.sampling, draw.allowed or b""
        mask += bytes(-len(mask) % 4)
        biases = {token: _bounded(bias) for token, bias in sampling.logit_bias.items()}
        biases |= dict.fromkeys(draw.banned, -math.inf)
        pairs = [struct.pack("if", *pair) for pair in biases.items() if 0 <= pair[0] < self._size]
        skipped = 0 if sampling.penalize_prompt else draw.prompt_length
        history = array("i", draw.history[skipped:] if sampling.has_penalties else ())
        rules = _RULES.pack(
            *(draw.allowed is not None, self._append(mask), 8 * len(mask)),
            *(self._append(b"".join(pairs)), len(pairs)),
            *(self._append(history.tobytes()), len(history), draw.prompt_length - skipped),
            max(_bounded(sampling.repetition_penalty), 1 / _LARGEST),
            _bounded(sampling.frequency_penalty),
            _bounded(sampling.presence_penalty),
        )
        return np.frombuffer(rules, np.int32)

    def _append(self, words: bytes) -> int:
        at = self._draws.size + len(self._lists)
        self._lists.frombytes(words)
        return at


def _bounded(value: float) -> float:
    return min(max(value, -_LARGEST), _LARGEST)


def _mix(z: NDArray[Any]) -> NDArray[Any]:
    """The finalizer of SplitMix64, on uint64."""
    z = (z ^ z >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ z >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return np.asarray(z ^ z >> np.uint64(31))
