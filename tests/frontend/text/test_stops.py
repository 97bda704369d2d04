"""Stop strings and patterns, against a search of the tokenizer's own decode."""

import re
from random import Random

import pytest

from surefoot import InvalidRequest
from surefoot.frontend.parsers import ReplyParser
from surefoot.frontend.parsers.reasoning import Thinking
from surefoot.frontend.text.detokenizer import Detokenizer
from surefoot.frontend.text.stops import ReasoningMarkers
from tests.frontend.helpers import byte_level, sentencepiece, state_of
from tests.frontend.text.streams import random_tokens, stream

THINK = ReasoningMarkers("<think>", "</think>", begun=False)


def first_stop(tokenizer, tokens, stops, min_tokens):
    """The slow way: decode every prefix. Gives the tokens kept, and the match's end and start."""
    before = ""
    for count in range(1, len(tokens) + 1):
        text = max(before, tokenizer.hf.decode(tokens[:count]).rstrip("\ufffd"), key=len)
        ends = [
            (start + len(stop), start)
            for stop in stops
            for start in range(len(text))
            if text.startswith(stop, start) and start + len(stop) > len(before)
        ]
        if ends and count > min_tokens:
            return count, *min(ends)
        before = text
    return None


@pytest.mark.parametrize("make", [byte_level, lambda: sentencepiece("gemma")])
@pytest.mark.parametrize("field", ["stop", "stop_regex"])
def test_stops_match_a_search_of_every_prefix_however_tokens_are_grouped(make, field):
    tokenizer, stopped = make(), 0
    for case in range(300):
        random = Random(case)
        tokens = random_tokens(random, tokenizer, noise=0)
        text = tokenizer.hf.decode(tokens)
        starts = [random.randrange(len(text)) for _ in range(random.randint(1, 3))]
        stops = [text[at : at + random.randint(1, 7)] + random.choice(["", "#"]) for at in starts]
        include, min_tokens = random.random() < 0.3, random.choice([0, 0, 4])
        params = {
            field: stops if field == "stop" else [re.escape(stop) for stop in stops],
            "include_stop_str_in_output": include,
            "min_tokens": min_tokens,
        }

        deltas, whole = stream(state_of(tokenizer=tokenizer, **params), tokens, random)

        assert "".join(deltas) == whole.text
        if found := first_stop(tokenizer, tokens, stops, min_tokens):
            count, end, start = found
            stopped += 1
            assert (whole.text, whole.token_ids) == (
                text[: end if include else start],
                tokens[:count],
            )
            assert (whole.finish_reason, whole.stop_reason) == ("stop", text[start:end])
        else:
            assert (whole.text, whole.token_ids, whole.finish_reason) == (text, tokens, "length")
    assert 100 < stopped < 280


def test_only_text_that_may_begin_a_stop_is_held_back():
    tokens = [id for character in "abxaxy" for id in byte_level().encode(character)]
    for params in ({"stop": "xyz"}, {"stop_regex": "xy+z"}):
        assert stream(state_of(**params), tokens)[0] == ["a", "b", "", "xa", "", "xy"]


def test_a_pattern_can_look_ahead_and_behind():
    tokens = [id for character in "a1 b2 b3!" for id in byte_level().encode(character)]
    deltas, whole = stream(state_of(stop_regex=r"(?<=b)\d(?=!)"), tokens)
    assert ("".join(deltas), whole.stop_reason) == ("a1 b2 b", "3")


@pytest.mark.parametrize("pattern", ["(", "a*", "(a{999}){999}", "(?x)a{ 99999999 }", "(" * 900])
def test_a_bad_pattern_is_refused(pattern):
    with pytest.raises(InvalidRequest) as refusal:
        state_of(stop_regex=pattern)
    assert refusal.value.param == "stop_regex"


def test_a_pattern_that_backtracks_for_ever_fails_its_request():
    with pytest.raises(InvalidRequest, match="too long"):
        stream(state_of(stop_regex=r"(a|aa)+\1[bc]"), byte_level().encode("a") * 200)


def test_a_stop_token_is_in_the_ids_but_not_in_the_text():
    sky, stop = byte_level().encode("sky"), byte_level().encode("!")
    whole = stream(state_of(stop_token_ids=stop), sky + stop, finish="stop")[1]
    assert (whole.text, whole.token_ids, whole.stop_reason) == ("sky", sky + stop, stop[0])
    kept = state_of(stop_token_ids=stop, include_stop_str_in_output=True)
    assert stream(kept, sky + stop, finish="stop")[1].text == "sky!"
    whole = stream(state_of(skip_special_tokens=False), [*sky, 2], finish="stop")[1]
    assert (whole.text, whole.stop_reason) == ("sky", None)


@pytest.mark.parametrize("make", [byte_level, sentencepiece])
@pytest.mark.parametrize("phrase", ["The sky is 🙂.\n", "안"])
def test_the_work_per_token_does_not_grow_with_the_text(make, phrase, monkeypatch):
    """Counts the characters read, and the tokens decoded."""
    tokenizer, work = make(), []

    def count(owner, name, size):
        original = getattr(owner, name)

        def counted(*args, **keywords):
            result = original(*args, **keywords)
            work.append(size(args, result))
            return result

        monkeypatch.setattr(owner, name, counted)

    count(Detokenizer, "read", lambda args, result: 1 + len(result))
    count(Detokenizer, "extend", lambda args, result: len(args[1]))
    count(type(tokenizer), "decode", lambda args, result: len(args[1]))

    def work_per_token(repeats):
        work.clear()
        tokens = tokenizer.encode(phrase * repeats, False)
        stream(state_of(tokenizer=tokenizer, stop="sky was", stop_regex=r"is \d+"), tokens)
        return sum(work) / len(tokens)

    assert work_per_token(1500) < 1.2 * work_per_token(300)


def said(text, random=None, tokenizer=None, **params):
    """The whole output of a model that says `text`. Its deltas add up to the same."""
    tokenizer = tokenizer or byte_level()
    request = state_of(tokenizer=tokenizer, **params)
    deltas, whole = stream(request, tokenizer.encode(text, False), random)
    assert "".join(deltas) == whole.text
    return whole


@pytest.mark.parametrize(
    ("params", "text", "reason"),
    [
        ({"stop": "<|im_start|>"}, "The\n", "<|im_start|>"),
        ({"stop": "\n<|im_start|>user"}, "The\nsky is", "\n<|im_start|>user"),
        ({"stop": ["<|im_start|>goat", "blue"]}, "The\nsky is\nuser ", "blue"),
        ({"stop": "<|im_start|>goat"}, "The\nsky is\nuser blue", None),
        ({"stop": "<|im_start|>", "min_tokens": 3}, "The\nsky is\n", "<|im_start|>"),
        ({"stop": "sky is"}, "The\n", "sky is"),  # Across a token that no stop spells.
        ({"stop_regex": r"<\|im_start\|>u\w"}, "The\nsky is\n", "<|im_start|>us"),
        (
            {"stop": "<|im_start|>user", "include_stop_str_in_output": True},
            "The\nsky is\n<|im_start|>user",
            "<|im_start|>user",
        ),
        (
            {"stop": "<|im_start|>user", "skip_special_tokens": False},
            "The\n<|im_start|>sky<|endoftext|> is\n",
            "<|im_start|>user",
        ),
    ],
)
def test_a_stop_may_spell_a_special_token_that_the_text_skips(params, text, reason):
    output = "The\n<|im_start|>sky<|endoftext|> is\n<|im_start|>user blue"
    for random in (None, *map(Random, range(5))):
        whole = said(output, random, **params)
        assert (whole.text, whole.stop_reason) == (text, reason)


def test_a_special_token_stops_a_sentencepiece_model_too():
    whole = said("The sky<s>is blue", tokenizer=sentencepiece(), stop="<s>")
    assert (whole.text, whole.stop_reason, whole.token_ids[-1]) == (" The sky", "<s>", 1)


@pytest.mark.parametrize("field", ["stop", "stop_regex"])
@pytest.mark.parametrize("markers", [("<think>", "</think>"), ("[THINK]", "[/THINK]")])
def test_stops_apply_to_what_the_parser_takes_for_the_answer(field, markers):
    """The second pair of markers is spelt by several tokens each."""
    stopped_after_reasoning = 0
    for case in range(300):
        random = Random(case)
        begun, stop = random.random() < 0.3, random.choice(["sky", "\n", ">", "]", " ", "\n\n"])
        pieces = ["sky", "\n", "\n\n", " ", "blue", markers[1], markers[1][:3]]
        text = random.choice(["", "\n", " \n"]) + markers[0] * (random.random() < 0.7)
        text += "".join(random.choices(pieces, k=random.randrange(8))) or "\n"

        def parse(text, begun=begun):
            return ReplyParser(Thinking(*markers, begun=begun), None, {}).parse(text)

        params = {field: stop if field == "stop" else re.escape(stop)}
        whole = said(text, random, reasoning=ReasoningMarkers(*markers, begun), **params)

        expected, got = parse(text), parse(whole.text)
        assert got.reasoning == expected.reasoning
        assert got.content == expected.content.partition(stop)[0]
        assert (whole.finish_reason == "stop") == (stop in expected.content)
        stopped_after_reasoning += bool(got.reasoning) and whole.finish_reason == "stop"
    assert stopped_after_reasoning > 5


def test_the_closing_marker_as_a_stop_gives_the_reasoning_alone():
    whole = said("<think>The sky</think>blue", reasoning=THINK, stop=["sky", "</think>"])
    assert (whole.text, whole.stop_reason) == ("<think>The sky", "</think>")


def test_a_patterns_start_is_the_answers():
    whole = said("<think>sky</think>\n\nsky", reasoning=THINK, stop_regex="^sky")
    assert whole.text == "<think>sky</think>\n\n"


def test_reasoning_is_streamed_as_it_comes():
    tokens = [id for piece in ("<think>", "s", "k", "y") for id in byte_level().encode(piece)]
    deltas, _ = stream(state_of(reasoning=THINK, stop="sky!"), tokens)
    assert deltas == ["<think>", "s", "k", "y"]
