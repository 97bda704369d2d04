"""Detokenizing and stopping, against the tokenizer's own decode."""

import re
from random import Random

import pytest

from surefoot import InvalidRequest
from surefoot.core.messages import Update
from surefoot.frontend.text.detokenizer import Detokenizer, decode_with_offsets
from tests.frontend.helpers import DELTA, byte_level, sentencepiece, state_of

TOKENIZERS = {
    "byte-level": byte_level,
    "llama": sentencepiece,
    "gemma": lambda: sentencepiece("gemma"),
    "metaspace": lambda: sentencepiece("metaspace"),
}
PHRASES = ["The sky", " is blue.", "안녕하세요", "🙂", "é", "\n", "  ", "\r\n", "<think>"]


@pytest.fixture(params=TOKENIZERS)
def tokenizer(request):
    return TOKENIZERS[request.param]()


def random_tokens(random, tokenizer, noise):
    tokens = []
    for _ in range(random.randrange(1, 10)):
        tokens += tokenizer.encode(random.choice(PHRASES), False)[random.random() < noise :]
        if random.random() < noise:
            tokens.append(random.choice([1, random.randrange(3, tokenizer.size)]))
    return tokens or [50]


def stream(request, tokens, random=None, finish="length"):
    """Feeds tokens in steps of one, or of random sizes. Returns the deltas and the whole."""
    sample, deltas, at = request.samples[0], [], 0
    while not sample.finish_reason:
        step = tokens[at : at + (random.randint(1, 6) if random else 1)]
        at += len(step)
        sample.extend(Update(0, step, finish=finish if at == len(tokens) else None))
        deltas.append(sample.delta().text)
    return deltas, sample.whole(0)


@pytest.mark.parametrize("skip", [True, False])
def test_text_equals_decode_and_what_is_settled_never_changes(tokenizer, skip):
    for case in range(500):
        tokens = random_tokens(Random(case), tokenizer, noise=0.4)
        expected = tokenizer.hf.decode(tokens, skip_special_tokens=skip)
        text = Detokenizer(tokenizer, tokenizer.special_ids if skip else set())
        for token in tokens:
            text.extend([token])
            assert expected.startswith(text.read(0, text.settled))
        text.finish()
        assert text.read(0, text.settled) == expected


def test_the_text_is_the_same_however_seldom_it_is_read(tokenizer):
    for case in range(50):
        random = Random(case)
        tokens = [id for _ in range(20) for id in random_tokens(random, tokenizer, noise=0.4)]
        [sample], pieces = state_of([1], tokenizer).samples, []
        for token in tokens:
            sample.extend(Update(0, [token]))
            if random.random() < 0.01:
                pieces.append(sample.delta().text)
        sample.extend(Update(0, finish="length"))
        pieces.append(sample.delta().text)
        assert "".join(pieces) == tokenizer.hf.decode(tokens, skip_special_tokens=True)


@pytest.mark.slow
def test_every_token_of_a_real_vocabulary_spells_what_it_decodes_to():
    from surefoot.checkpoints import open_tokenizer_folder
    from surefoot.frontend.text.tokenizer import load_tokenizer

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    folder = open_tokenizer_folder(name)
    tokenizer = load_tokenizer(folder, name)
    from transformers import AutoTokenizer

    oracle = AutoTokenizer.from_pretrained(folder)
    ids = range(tokenizer.size)
    assert [tokenizer.token_text(id) for id in ids] == oracle.batch_decode([[id] for id in ids])
    text = "<|im_start|>user\nIn 2024,  café's 안녕 🙂\n\n\tcost $3.50<|im_end|>"
    assert tokenizer.encode(text) == oracle.encode(text)


@pytest.mark.parametrize("make", [byte_level, sentencepiece])
def test_characters_that_span_tokens_are_streamed_whole(make):
    text = "안녕하세요 🙂🦙 The 한글"
    deltas, _ = stream(state_of(tokenizer=make(), output_kind=DELTA), make().encode(text, False))
    assert "".join(deltas).strip() == text
    assert sum(map(bool, deltas)) > 2


def test_a_completion_keeps_its_first_space_unless_it_begins_the_text():
    blue = sentencepiece().encode("blue", False)
    assert stream(state_of("The sky is", sentencepiece()), blue)[1].text == " blue"
    assert stream(state_of("", sentencepiece()), blue)[1].text == "blue"


def test_chosen_special_tokens_stay_in_the_text():
    tokens = [0, 1, *byte_level().encode("sky")]
    assert stream(state_of(), tokens)[1].text == "sky"
    assert stream(state_of(keep_token_ids=[1]), tokens)[1].text == "<|im_start|>sky"


def test_offsets_say_where_each_token_starts():
    tokens = byte_level().encode("The sky is blue")
    text, offsets = decode_with_offsets(byte_level(), tokens)
    pieces = [text[a:b] for a, b in zip(offsets, [*offsets[1:], None], strict=True)]
    assert pieces == [byte_level().hf.decode([token]) for token in tokens]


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
