"""Questions about logits go to the device in one transfer, and all answers come back in another."""

import math
import struct
from array import array
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from surefoot.backends.cuda.device import Device
from surefoot.backends.cuda.kernels import sampler as kernels
from surefoot.core.draws import Draw, Drawn, Ranking, Report, Score

_WARPS = 16
_HEAD = 5  # Words of a description before its lists.


class Choice(NamedTuple):
    """Asks for a token. The kernel reads these words by number. `_at` is a place in the packet."""

    row: int  # 0
    vocab_size: int
    mask_at: int
    mask_bits: int
    biases_at: int  # 4
    biases: int
    history_at: int
    history: int
    prompt_length: int  # 8
    top_k: int
    key_low: int
    key_high: int
    keep_noise: bool  # 12
    repetition_penalty: float
    frequency_penalty: float
    presence_penalty: float
    temperature: float  # 16
    log_min_p: float
    top_p: float


class Description(NamedTuple):
    """Asks about a row of the logits or, if processed, about the copy that a `Choice` has left."""

    processed: bool  # 0
    row: int
    choice: int  # The `Choice` whose token is described. If negative, that is `token`.
    token: int
    top: int  # 4
    asked_at: int
    asked: int
    answer_at: int


_CHOICE = struct.Struct("10i2Ii6f")


class _Described(NamedTuple):
    finite: bool
    rank: int
    peak: float
    log_mass: float  # Of exp(value - peak).
    own: float
    top_tokens: list[int]
    top_values: list[float]
    asked: list[float]

    def score(self, token: int, report: Report, offset: float = 0.0) -> Score:
        """`offset` is what was taken from every value."""
        values = np.array([self.own, *self.top_values, *self.asked], np.float32)
        if report.mode.endswith("logprobs"):
            values = values - np.float32(self.peak) - np.float32(self.log_mass)
        else:
            values += np.float32(offset)
        own, *rest = values.tolist()
        count = len(self.top_tokens)
        return Score(token, own, self.rank, self.top_tokens, rest[:count], rest[count:])


def draw(device: Device, logits: Tensor, draws: Sequence[Draw]) -> list[Drawn]:
    questions = _Questions(logits, len(draws))
    reports = {}
    for index, one in enumerate(draws):
        questions.choose(one)
        if one.report:
            processed = one.report.mode.startswith("processed")
            row = index if processed else one.row
            reports[index] = questions.describe(row, one.report, processed, choice=index)
    questions.ask(device)

    answers = []
    for index, one in enumerate(draws):
        token, offset = questions.choice(index)
        score = None
        if one.report and token >= 0:
            asked = reports[index]
            score = questions.answer(asked).score(token, one.report, offset * asked.processed)
        answers.append(Drawn(token, score))
    return answers


def score(
    device: Device, logits: Tensor, rows: Sequence[int], tokens: Sequence[int], report: Report
) -> list[Score | None]:
    questions = _Questions(logits, 0)
    asked = [questions.describe(r, report, token=t) for r, t in zip(rows, tokens, strict=True)]
    questions.ask(device)
    answers = zip(map(questions.answer, asked), tokens, strict=True)
    return [answer.score(token, report) if answer.finite else None for answer, token in answers]


def rank(device: Device, logits: Tensor, draws: Sequence[Draw], count: int) -> list[Ranking]:
    questions, report, asked = _Questions(logits, len(draws)), Report(count), []
    for index, one in enumerate(draws):
        questions.choose(one, ranking=True)
        asked.append(questions.describe(index, report, processed=True, choice=index))
    questions.ask(device)

    rankings = []
    for index, answer in enumerate(map(questions.answer, asked)):
        kept = len(answer.top_tokens) if questions.choice(index)[0] >= 0 else 0
        chances = [math.exp(v - answer.peak - answer.log_mass) for v in answer.top_values[:kept]]
        rankings.append(Ranking(answer.top_tokens[:kept], chances))
    return rankings


class _Questions:
    """The answers begin with two words for each `Choice`."""

    def __init__(self, logits: Tensor, choices: int) -> None:
        assert logits.is_contiguous()
        self._logits, self._size = logits, logits.shape[1]
        self._packet = array("i")
        self._choices: list[Choice] = []
        self._descriptions: list[Description] = []
        self._answer_words = 2 * choices
        self._integers: list[int] = []
        self._reals: list[float] = []

    def choose(self, draw: Draw, ranking: bool = False) -> None:
        """A ranking keeps the noise in its copy, and knows no min_p, top_k or top_p."""
        assert 0 <= draw.row < len(self._logits)
        sampling, size = draw.sampling, self._size
        mask = draw.allowed or b""
        mask += bytes(-len(mask) % 4)
        biases = {token: _bounded(bias) for token, bias in sampling.logit_bias.items()}
        biases |= dict.fromkeys(draw.banned, -math.inf)
        pairs = [struct.pack("if", *pair) for pair in biases.items() if 0 <= pair[0] < size]
        skipped = 0 if sampling.penalize_prompt else draw.prompt_length
        history = array("i", draw.history[skipped:] if sampling.has_penalties else ())
        key = _mix(_mix(sampling.seed + 0x9E3779B97F4A7C15) + draw.position)
        min_p, top_k, top_p = (
            (0.0, 0, 1.0) if ranking else (sampling.min_p, sampling.top_k, sampling.top_p)
        )
        choice = Choice(
            row=draw.row,
            vocab_size=min(draw.vocab_size, size),
            mask_at=self._append(mask),
            mask_bits=-1 if draw.allowed is None else 8 * len(mask),
            biases_at=self._append(b"".join(pairs)),
            biases=len(pairs),
            history_at=self._append(history.tobytes()),
            history=len(history),
            prompt_length=draw.prompt_length - skipped,
            top_k=min(top_k or size, size),
            key_low=key % 2**32,
            key_high=key >> 32,
            keep_noise=ranking,
            repetition_penalty=max(_bounded(sampling.repetition_penalty), 1e-30),
            frequency_penalty=_bounded(sampling.frequency_penalty),
            presence_penalty=_bounded(sampling.presence_penalty),
            temperature=_bounded(sampling.temperature),
            log_min_p=math.log(min(min_p, 1)) if min_p > 0 else -math.inf,
            top_p=_bounded(top_p),
        )
        self._choices.append(choice)

    def describe(
        self, row: int, report: Report, processed: bool = False, choice: int = -1, token: int = 0
    ) -> Description:
        assert processed or 0 <= row < len(self._logits)
        top, ids = min(max(report.top, 0), self._size), array("i", report.token_ids)
        at = self._append(ids.tobytes())
        asked = Description(processed, row, choice, token, top, at, len(ids), self._answer_words)
        self._descriptions.append(asked)
        self._answer_words += _HEAD + 2 * top + len(ids)
        return asked

    def ask(self, device: Device) -> None:
        if not self._answer_words:
            return
        logits, size = self._logits, self._size
        choices, descriptions = self._choices, self._descriptions
        choices_at = self._append(b"".join(_CHOICE.pack(*choice) for choice in choices))
        descriptions_at = len(self._packet)
        for description in descriptions:
            self._packet.extend(description)

        packet = device.upload(self._packet)
        answers = device.empty(self._answer_words, dtype=torch.int32)
        copies = device.empty(len(choices), size) if choices else logits
        if choices:
            marks = device.empty(len(choices), size, dtype=torch.int32)
            asked = packet, choices_at, len(Choice._fields), answers, size
            device.launch(
                kernels.choose, [len(choices)], logits, copies, marks, *asked, num_warps=_WARPS
            )
        if descriptions:
            device.launch(
                kernels.describe,
                [len(descriptions)],
                *(logits, copies, packet, descriptions_at, len(Description._fields), answers, size),
                CHUNKS=max(2, next_power_of_2(cdiv(size, kernels.CHUNK.value))),
                num_warps=_WARPS,
            )
        words = device.download(answers)
        self._integers = words.tolist()
        with np.errstate(invalid="ignore"):  # Not every word is a float.
            self._reals = words.view(np.float32).tolist()

    def choice(self, index: int) -> tuple[int, float]:
        """The token, and what was taken from every value of the copy."""
        return self._integers[2 * index], self._reals[2 * index + 1]

    def answer(self, asked: Description) -> _Described:
        at, integers, reals = asked.answer_at, self._integers, self._reals
        tokens_at = at + _HEAD
        values_at, asked_at = tokens_at + asked.top, tokens_at + 2 * asked.top
        values = [value for value in reals[values_at:asked_at] if value > -math.inf]
        return _Described(
            finite=bool(integers[at]),
            rank=integers[at + 1],
            peak=reals[at + 2],
            log_mass=reals[at + 3],
            own=reals[at + 4],
            top_tokens=integers[tokens_at : tokens_at + len(values)],
            top_values=values,
            asked=reals[asked_at : asked_at + asked.asked],
        )

    def _append(self, words: bytes) -> int:
        at = len(self._packet)
        self._packet.frombytes(words)
        return at


def _bounded(value: float) -> float:
    return min(max(value, -1e30), 1e30)


def _mix(z: int) -> int:
    """The finalizer of SplitMix64."""
    z %= 2**64
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
    return z ^ z >> 31
