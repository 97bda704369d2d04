"""A tokenizer rebuilt from a GGUF file gives the ids of the one that the file was made from."""

import io
import json

import pytest
import sentencepiece
import tokenizers
from huggingface_hub import hf_hub_download

from surefoot.checkpoints import open_tokenizer_folder
from surefoot.checkpoints.gguf.header import Header
from surefoot.checkpoints.gguf.pretokenizers import PRETOKENIZERS
from surefoot.checkpoints.gguf.tokenizer import eos_token_ids
from surefoot.core.errors import CheckpointError
from surefoot.frontend.text.tokenizer import load_tokenizer
from tests import tiny
from tests.checkpoints import gguf_writer

TEXTS = [
    *tiny.CORPUS.splitlines(),
    "  two spaces,\ta tab\r\n\n and a trailing one ",
    "I'LL say it's 1234567 + ½, camelCase_42!!",
    "你好、世界。привет नमस्ते 👩‍👩‍👧 e\u0301",
    "def f(x):\n    return x  # <|im_end|><think>",
]


def write(tmp_path, **settings):
    metadata = {
        f"tokenizer.{k}" if "chat" in k else f"tokenizer.ggml.{k}": v for k, v in settings.items()
    }
    return gguf_writer.write(tmp_path / "vocabulary.gguf", "llama", metadata, {})


def byte_level(tmp_path, original, **settings):
    described = json.loads(original.to_str())
    added = {token["id"]: 3 if token["special"] else 4 for token in described["added_tokens"]}
    ids = range(original.get_vocab_size())
    usual = {
        "model": "gpt2",
        "pre": "gpt-2",
        "tokens": [*map(original.id_to_token, ids), f"[PAD{len(ids)}]"],
        "token_type": [*(added.get(id, 1) for id in ids), 5],
        "merges": [" ".join(pair) for pair in described["model"]["merges"]],
    }
    return write(tmp_path, **usual | settings)


@pytest.mark.parametrize(
    ("name", "pre"),
    [
        (None, "gpt-2"),
        pytest.param("HuggingFaceTB/SmolLM2-135M-Instruct", "smollm", marks=pytest.mark.slow),
    ],
)
def test_a_byte_level_vocabulary(tmp_path, name, pre):
    original = tiny.tokenizer().backend_tokenizer
    if name:
        original = tokenizers.Tokenizer.from_file(hf_hub_download(name, "tokenizer.json"))
    ours = load_tokenizer(byte_level(tmp_path, original, pre=pre), "")
    assert ours.size == original.get_vocab_size() and ours.byte_level
    for text in TEXTS:
        assert ours.encode(text) == (ids := original.encode(text).ids)
        assert ours.decode(ids, skip_special_tokens=True) == original.decode(ids)


@pytest.mark.parametrize("prefix", [True, False])
def test_a_sentencepiece_vocabulary(tmp_path, prefix):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(tiny.CORPUS.splitlines()),
        model_writer=(stored := io.BytesIO()),
        **{"model_type": "bpe", "vocab_size": 400, "byte_fallback": True, "minloglevel": 2},
        **{"normalization_rule_name": "identity", "remove_extra_whitespaces": False},
        add_dummy_prefix=prefix,
    )
    original, ids = sentencepiece.SentencePieceProcessor(model_proto=stored.getvalue()), range(400)
    path = write(
        tmp_path,
        model="llama",
        tokens=[original.id_to_piece(id) for id in ids],
        scores=[original.get_score(id) for id in ids],
        token_type=[2, 3, 3, *(6 if original.is_byte(id) else 1 for id in ids[3:])],
        add_space_prefix=prefix,
    )
    ours = load_tokenizer(path, "")
    for text in TEXTS:
        assert ours.encode(text) == [1, *original.encode(text)]
        assert ours.decode(ours.encode(text), skip_special_tokens=True) == text
    assert ours.encode("a</s>b", False) == [*original.encode("a"), 2, *original.encode("b")]


@pytest.mark.parametrize(
    ("pre", "words"),
    [
        ("llama-bpe", "I|'LL| pay|$|123|45| camelCase你好|!\n"),
        ("qwen2", "I|'LL| pay|$|1|2|3|4|5| camelCase你好|!\n"),
        ("gpt-4o", "I'LL| pay|$|123|45| camel|Case你好|!\n"),
        ("tekken", "I|'LL| pay|$|1|2|3|4|5| camel|Case你好|!\n"),
        ("deepseek-v3", "I|'LL| pay|$|123|45| camelCase|你好|!\n"),
    ],
)
def test_words_are_split_as_the_name_says(tmp_path, pre, words):
    path, text = (
        byte_level(tmp_path, tiny.tokenizer().backend_tokenizer, pre=pre),
        words.replace("|", ""),
    )
    pieces = load_tokenizer(path, "").hf.backend_tokenizer.pre_tokenizer.pre_tokenize_str(text)
    assert "|".join(text[slice(*span)] for _, span in pieces) == words


def test_every_pattern_compiles():
    for patterns, *_ in set(PRETOKENIZERS.values()):
        assert all(map(tokenizers.Regex, patterns))


def test_the_file_names_the_first_token_the_last_ones_and_the_templates(tmp_path):
    path = byte_level(
        tmp_path,
        tiny.tokenizer().backend_tokenizer,
        **{"bos_token_id": 1, "add_bos_token": True, "eos_token_id": 0},
        **{"chat_template": "a", "chat_templates": ["tool_use"], "chat_template.tool_use": "b"},
    )
    ours = load_tokenizer(path, "")
    assert ours.encode("") == [1] and ours.encode("", add_special_tokens=False) == []
    assert eos_token_ids(Header(path)) == [0, tiny.EOS_ID]
    assert ours.hf.chat_template == {"default": "a", "tool_use": "b"}


def test_the_end_of_a_turn_is_special_even_if_the_file_calls_it_plain_text(tmp_path):
    original = tiny.tokenizer().backend_tokenizer
    path = byte_level(tmp_path, original, token_type=[1] * (tiny.VOCAB_SIZE + 1))
    assert load_tokenizer(path, "").encode(tiny.EOS) == [tiny.EOS_ID]
    assert tiny.EOS_ID in eos_token_ids(Header(path))


def test_a_folders_own_tokenizer_comes_before_that_of_its_gguf_file(tmp_path):
    path = byte_level(tmp_path, tiny.tokenizer().backend_tokenizer)
    assert open_tokenizer_folder(str(tmp_path)) == path
    tiny.tokenizer().save_pretrained(tmp_path)
    assert open_tokenizer_folder(str(tmp_path)) == tmp_path


@pytest.mark.parametrize("change", [{"pre": "new"}, {"model": "t5"}])
def test_an_unknown_kind_is_not_guessed(tmp_path, change):
    with pytest.raises(CheckpointError, match="--tokenizer"):
        load_tokenizer(byte_level(tmp_path, tiny.tokenizer().backend_tokenizer, **change), "")
