"""Detokenizing, against the tokenizer's own decode."""

from random import Random

import pytest

from surefoot.core.messages import Update
from surefoot.frontend.text.detokenizer import Detokenizer, decode_with_offsets
from tests.frontend.helpers import DELTA, byte_level, sentencepiece, state_of
from tests.frontend.text.streams import random_tokens, stream

TOKENIZERS = {
    "byte-level": byte_level,
    "llama": sentencepiece,
    "gemma": lambda: sentencepiece("gemma"),
    "metaspace": lambda: sentencepiece("metaspace"),
}


@pytest.fixture(params=TOKENIZERS)
def tokenizer(request):
    return TOKENIZERS[request.param]()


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
