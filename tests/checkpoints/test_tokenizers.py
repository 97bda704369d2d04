"""Folders that have a tokenizer only in the format of its own library."""

import base64
import io
import json

import sentencepiece

from surefoot.core.config import EngineConfig
from surefoot.frontend.text.model_text import load_texts
from tests import tiny


def only(folder, name, content):
    (folder / "config.json").write_text('{"model_type": "mistral"}')
    (folder / name).write_bytes(content)
    return load_texts(EngineConfig(model=str(folder)))


def test_sentencepiece(tmp_path):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(tiny.CORPUS.splitlines()),
        model_writer=(model := io.BytesIO()),
        vocab_size=tiny.VOCAB_SIZE,
        model_type="bpe",
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    oracle = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    texts = only(tmp_path, "tokenizer.model", model.getvalue())
    for text in ("The sky is  blue.\nHé 🙂", " hello"):
        assert texts.tokenizer.encode(text) == oracle.encode(text, add_bos=True)
    assert texts.eos_token_ids == {oracle.eos_id()}


def test_tekken(tmp_path):
    tokens = [*(bytes([byte]) for byte in range(256)), b"ky", b" s", b" sky"]
    tekken = {
        "config": {"pattern": r" ?\p{L}+|\s+|[^\s\p{L}]+", "default_num_special_tokens": 10},
        "vocab": [{"token_bytes": base64.b64encode(token).decode()} for token in tokens],
        "special_tokens": [
            {"rank": rank, "token_str": text} for rank, text in enumerate(["<unk>", "<s>", "</s>"])
        ],
    }
    texts = only(tmp_path, "tekken.json", json.dumps(tekken).encode())
    assert texts.tokenizer.encode("A sky") == [1, 10 + ord("A"), 10 + tokens.index(b" sky")]
    assert texts.eos_token_ids == {2}
