"""The limits on a request's input and on all open answers, and what prompts share."""

import copy
import string
from itertools import product

import pytest

from surefoot import InvalidRequest, Overloaded, SamplingParams, StructuredOutputsParams
from surefoot.frontend.requests import size_limit
from surefoot.frontend.requests.inputs import Request
from surefoot.frontend.requests.size_limit import InputLimit, OpenAnswers, SizeLimit
from surefoot.frontend.text.tokenizer import Tokenizer
from tests.frontend.helpers import byte_level, engine_info, processor, state_of

WORDS = ["".join(letters) for letters in product(string.ascii_lowercase, repeat=3)]


def process(requests):
    return processor().process(requests, 0, InputLimit(512))


@pytest.mark.parametrize(
    "patterns",
    [
        [f"{word}[a-c]{{19000}}" for word in WORDS[:256]],
        ["(?:" + "a." * 500 + "){9000}"],
        [r"(?fi)[\x00-\uffff]{19000}"],
    ],
    ids=["many", "long", "case-folded"],
)
def test_patterns_that_would_compile_to_too_much_are_refused_first(patterns, monkeypatch):
    monkeypatch.setattr("surefoot.frontend.requests.processor.compile_pattern", None)
    with pytest.raises(InvalidRequest, match="stop_regex takes the request's input over the limit"):
        process([Request("x", SamplingParams(stop_regex=patterns))])


def test_the_largest_patterns_of_the_stated_limits_are_served():
    for patterns in ("z7[a-c]{19000}", [f"zq{word}[a-z]+qq" for word in WORDS[:256]]):
        assert process([Request("x", SamplingParams(stop_regex=patterns))])[0].stops


@pytest.mark.parametrize(
    ("param", "make"),
    [
        ("prompt", lambda: Request([7] * 400)),
        ("bad_words", lambda: Request("x", SamplingParams(bad_words=["~" * 200]))),
        (
            "logit_bias",
            lambda: Request("x", SamplingParams(logit_bias=dict.fromkeys(range(400), 1))),
        ),
        ("stop", lambda: Request("x", SamplingParams(stop="a" * 400))),
    ],
)
def test_the_input_limit_counts_all_prompts_together(param, make, monkeypatch):
    monkeypatch.setattr(size_limit, "MAX_INPUT_SIZE", 1000)
    assert process([make() for _ in range(3)])
    with pytest.raises(InvalidRequest, match="over the limit of 1512 tokens") as refusal:
        process([make() for _ in range(4)])
    assert refusal.value.param == param


def test_prompts_that_differ_only_in_small_parameters_share_the_large():
    common = SamplingParams(
        logit_bias={5: 1},
        allowed_token_ids=[6, 5, 6],
        bad_words=["sky"],
        stop_regex="a+b",
        structured_outputs=StructuredOutputsParams(choice=["a"]),
    )
    seeded, other = copy.copy(common), copy.copy(common)
    seeded.seed, other.logit_bias = 3, {6: 1}
    first, second, third = process([Request("x", each) for each in (common, seeded, other)])
    assert first.submit.constraints is second.submit.constraints
    assert first.submit.constraints.allowed_token_ids == [5, 6]
    assert first.stops is second.stops
    assert second.submit.sampling.seed == 3
    assert third.submit.constraints.logit_bias == {6: 1}
    assert third.submit.constraints.id != first.submit.constraints.id


@pytest.mark.parametrize("keep", [None, 1000, -1])
def test_a_long_text_is_never_tokenized_whole_in_vain(keep, monkeypatch):
    text, lengths, encode = "🦙 goat" * 100_000, [], Tokenizer.encode
    expected = byte_level().encode(text[-20_000:])
    monkeypatch.setattr(Tokenizer, "encode", lambda *a: lengths.append(len(a[1])) or encode(*a))
    request = Request(text, SamplingParams(truncate_prompt_tokens=keep, max_tokens=96))
    if keep:
        [state] = processor(context=65536).process([request], 0)
        assert state.prompt_token_ids[-1000:] == expected[-1000:]
        assert len(state.prompt_token_ids) == (65440 if keep == -1 else keep)
    else:
        with pytest.raises(InvalidRequest, match="maximum context length is 65536"):
            processor(context=65536).process([request], 0)
    assert max(lengths) < len(text) / 5


def test_a_long_text_that_fits_is_tokenized_whole():
    text = " assistant" * 20_000
    ids = byte_level().encode(text)
    [state] = processor(context=len(ids) + 1).process([Request(text)], 0)
    assert state.prompt_token_ids == ids


def test_open_answers_share_a_limit_and_the_large_give_way_first(monkeypatch):
    monkeypatch.setattr(size_limit, "MAX_OPEN_SIZE", 400_000)
    answers = OpenAnswers()

    def open_answer(n):
        state = state_of([7] * 372, n=n)  # With its own objects, a sample counts as 500 tokens.
        answer = SizeLimit([state], engine_info(), 0)
        answer.open(answers)
        return answer, state

    large = [open_answer(180) for _ in range(3)]
    with pytest.raises(Overloaded, match="of at most 300000"):
        open_answer(180)
    small = [open_answer(1)]
    small[0][0].add(small[0][1], 5000)
    small += (open_answer(1) for _ in range(15))
    with pytest.raises(Overloaded):
        large[0][0].add(large[0][1], 5000)
    with pytest.raises(Overloaded):
        small += (open_answer(1) for _ in range(20))

    del large[:], small[:]
    assert open_answer(180)


def test_a_generated_token_counts_among_open_answers_with_its_text(monkeypatch):
    monkeypatch.setattr(size_limit, "MAX_OPEN_SIZE", 400_000)
    answers, state = OpenAnswers(), state_of()
    small, growing = (SizeLimit([state], engine_info(), 0) for _ in range(2))
    small.open(answers)
    growing.open(answers)
    growing.add(state, 70_000)
    with pytest.raises(Overloaded):
        growing.add(state, 10_000)


def test_a_text_of_one_byte_tokens_is_not_tokenized_whole_in_vain(monkeypatch):
    context, lengths, encode = 2**16, [], Tokenizer.encode
    monkeypatch.setattr(Tokenizer, "encode", lambda *a: lengths.append(len(a[1])) or encode(*a))
    with pytest.raises(InvalidRequest, match="maximum context length"):
        processor(context=context).process([Request("~" * 4 * context)], 0)
    assert max(lengths) < context


def test_tokenize_has_a_limit_in_tokens(monkeypatch):
    monkeypatch.setattr("surefoot.frontend.requests.processor.MAX_TOKENIZED", 1000)
    assert len(processor().tokenize("~" * 1000, False)) == 1000
    for length in (1001, 2**18):
        with pytest.raises(InvalidRequest, match="or 1000 tokens"):
            processor().tokenize("~" * length, False)
