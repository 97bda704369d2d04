"""The cache of a chat's turns, against the tokenizer's own encoding of the whole text."""

from random import Random

import pytest
from tokenizers import AddedToken, normalizers, pre_tokenizers
from tokenizers import Tokenizer as Backend
from transformers import PreTrainedTokenizerFast

from surefoot import SamplingParams
from surefoot.frontend.requests.inputs import Request
from surefoot.frontend.text import turn_cache
from surefoot.frontend.text.template import Chat
from surefoot.frontend.text.tokenizer import Tokenizer
from surefoot.frontend.text.turn_cache import TurnCache
from tests.frontend.helpers import byte_level, processor, sentencepiece

PIECES = ["The sky", " is", "blue", " ", "\n", "é", "🙂", "x", "<", ">", "<s>", "</s>", "</s>x"]
PIECES += ["<|im_start|>", "<|im_end|>", "<|im_", "\uff1c/s\uff1e"]


def variant(*added, **parts):
    """A SentencePiece tokenizer whose turns end with </s>."""
    backend = Backend.from_str(sentencepiece().to_json())
    backend.add_special_tokens(list(added))
    for name, part in parts.items():
        setattr(backend, name, part)
    template = "{% for m in messages %}{{ m.content }}</s>{% endfor %}"
    return Tokenizer(PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template))


def ending(**flags):
    return AddedToken("</s>", special=True, **{"normalized": False} | flags)


def metaspace():
    first_word = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    return variant(normalizer=normalizers.NFKC(), pre_tokenizer=first_word)


def whole_words():
    """Its model has </s> as a word, which the normalizer can spell from other characters."""
    tokenizer = variant(
        normalizer=normalizers.NFKC(), pre_tokenizer=pre_tokenizers.WhitespaceSplit()
    )
    tokenizer.hf.backend_tokenizer.model.ignore_merges = True
    return tokenizer


@pytest.mark.parametrize(
    ("make", "is_cached"),
    [
        (byte_level, True),
        (variant, True),
        (metaspace, True),
        (whole_words, True),
        (lambda: variant(ending(rstrip=True)), True),
        (lambda: variant(ending(lstrip=True)), False),
        (lambda: variant(ending(single_word=True)), False),
        (lambda: variant(ending(normalized=True)), False),
        (lambda: variant("</s>x"), False),
        (lambda: variant("x<"), False),
    ],
)
def test_a_text_has_the_same_ids_whatever_came_before(make, is_cached, monkeypatch):
    monkeypatch.setattr(turn_cache, "MAX_BYTES", 20_000)
    tokenizer, random = make(), Random(0)
    cache = TurnCache(tokenizer)
    for _ in range(300):
        text = "".join(random.choices(PIECES, k=random.randrange(12)))
        assert cache.encode(text, None) == tokenizer.hf.encode(text, add_special_tokens=False)
    assert bool(tokenizer.turn_marker) == is_cached


def test_a_users_truncation_leaves_nothing_in_the_cache():
    tokenizer, text = variant(), "The sky</s>The sky is blue is blue"
    cache = TurnCache(tokenizer)
    tokenizer.hf(text, truncation=True, max_length=5)
    cache.encode(text, None)
    expected = tokenizer.hf.encode(text, add_special_tokens=False)
    assert len(expected) > 5 and cache.encode(text, None) == expected


def characters_tokenized(monkeypatch, texts, salts=(None, None), **config):
    """For each of some chats in turn."""
    front, counts, encode = processor(**config), [], Tokenizer.encode

    def counted(self, text, special):
        counts[-1] += len(text)
        return encode(self, text, special)

    with monkeypatch.context() as patch:
        patch.setattr(Tokenizer, "encode", counted)
        for turns, salt in zip(texts, salts, strict=True):
            counts.append(0)
            chat = Chat([{"role": "user", "content": text} for text in turns])
            front.process([Request(chat, SamplingParams(), cache_salt=salt)], 0)
    return counts


def test_only_new_turns_are_tokenized_within_a_salt_and_a_bound(monkeypatch):
    first = ["The sky is blue. " * 20]
    chats = [first, [*first, "Why?"]]

    assert characters_tokenized(monkeypatch, chats)[1] < 40
    assert characters_tokenized(monkeypatch, chats, salts=("a", "b"))[1] > 340
    assert characters_tokenized(monkeypatch, chats, enable_prefix_caching=False)[1] > 340
    monkeypatch.setattr(turn_cache, "MAX_BYTES", 500)
    assert characters_tokenized(monkeypatch, chats)[1] > 340
