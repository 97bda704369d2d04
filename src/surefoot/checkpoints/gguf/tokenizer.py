"""Rebuilds a tokenizer from a GGUF file's vocabulary, to give the ids that llama.cpp gives."""

import json
import logging
from pathlib import Path
from typing import Any

from gguf import TokenType

from surefoot.checkpoints.files import printable
from surefoot.checkpoints.gguf.header import Header
from surefoot.checkpoints.gguf.pretokenizers import PRETOKENIZERS
from surefoot.core.errors import CheckpointError

logger = logging.getLogger(__name__)

Json = dict[str, Any]

_SPACE = "▁"
_SPECIAL_TYPES = (TokenType.CONTROL, TokenType.UNKNOWN)
_ADDED_TYPES = (*_SPECIAL_TYPES, TokenType.USER_DEFINED)
_ROLES = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}
_ROLES |= {"seperator": "sep_token"}  # As GGUF spells it.
_USUAL_IDS = {
    "llama": {"unknown": 0, "bos": 1, "eos": 2},
    "bert": {"unknown": 100, "bos": 101, "seperator": 102},
}
# The file has room for few of generation_config.json's stop tokens. Like llama.cpp, go by names.
_TURN_ENDINGS = {
    *("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|eot|>", "<|im_end|>", "<|endoftext|>"),
    *("<|end|>", "<|return|>", "<|call|>", "<end_of_turn>", "<eos>", "<turn|>", "<|tool_response>"),
    *("<\uff5cend▁of▁sentence\uff5c>", "[e~[", "[EOS]", "[EOT]", "<end_of_utterance>"),
}


def eos_token_ids(header: Header) -> list[int]:
    tokens, _ = _vocabulary(header)
    named = {token: id for id, token in enumerate(tokens) if token in _TURN_ENDINGS}
    if "<|return|>" in named:  # In gpt-oss's format, a reply goes on after <|end|>.
        named.pop("<|end|>", None)
    stated = [_id(header, role, tokens) for role in ("eos", "eot", "eom")]
    return list(dict.fromkeys(id for id in (*stated, *named.values()) if id is not None))


def load_gguf_tokenizer(path: Path) -> Any:
    """A tokenizer of transformers, with the file's chat templates."""
    from tokenizers import Tokenizer, processors
    from transformers import PreTrainedTokenizerFast

    header = Header(path)
    tokens, types = _vocabulary(header)
    description, adds_bos = _description(header, tokens, types)
    backend = Tokenizer.from_str(json.dumps(description))
    kind, ids = _model(header), {role: _id(header, role, tokens) for role in _ROLES}
    roles = {role: id for role, id in ids.items() if id is not None}

    # Gemma 4 needs its BOS, which its first files denied.
    adds_bos = header.get("tokenizer.ggml.add_bos_token", bool, adds_bos) or kind == "gemma4"
    adds_eos = header.get("tokenizer.ggml.add_eos_token", bool, False)
    template = ["bos"] * adds_bos + ["$A"] + ["eos"] * adds_eos
    template = ["bos", "$A", "seperator"] if kind == "bert" else template
    backend.post_processor = processors.TemplateProcessing(
        single=[piece for piece in template if piece in (*roles, "$A")],
        special_tokens=[
            {"id": role, "ids": [id], "tokens": [tokens[id]]} for role, id in roles.items()
        ],
    )
    named = {_ROLES[role]: tokens[id] for role, id in roles.items() if types[id] in _ADDED_TYPES}
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=_chat_template(header), **named
    )


def _model(header: Header) -> str:
    return header.get("tokenizer.ggml.model", str, "none")


def _vocabulary(header: Header) -> tuple[list[str], list[int]]:
    """Without the made-up tokens that pad it to the size of the embedding."""
    tokens = header.get("tokenizer.ggml.tokens", list[str], [])
    plain = [int(TokenType.NORMAL)] * len(tokens)
    types = header.get("tokenizer.ggml.token_type", list[int], plain)
    if len(types) != len(tokens):
        raise CheckpointError(f"{header.path} is damaged: not every token has a type.")
    while tokens and tokens[-1] == f"[PAD{len(tokens) - 1}]":
        tokens.pop()
    for id, token in enumerate(tokens):  # Some published files have these as plain text.
        if token in _TURN_ENDINGS and types[id] == TokenType.NORMAL:
            types[id] = TokenType.CONTROL
    return tokens, types[: len(tokens)]


def _id(header: Header, role: str, tokens: list[str]) -> int | None:
    usual = _USUAL_IDS.get(_model(header), {})
    id = header.get(f"tokenizer.ggml.{role}_token_id", int, usual.get(role, -1))
    return id if 0 <= id < len(tokens) else None


def _chat_template(header: Header) -> str | dict[str, str] | None:
    key = "tokenizer.chat_template"
    default, names = header.get(key, str, ""), header.get(f"{key}s", list[str], [])
    named = {name: header.get(f"{key}.{name}", str) for name in names}
    return ({"default": default} if default else {}) | named if named else default or None


def _description(header: Header, tokens: list[str], types: list[int]) -> tuple[Json, bool]:
    """The contents of a tokenizer.json, and whether a prompt starts with BOS unless it is said."""
    vocabulary = {token: id for id, token in enumerate(tokens)}
    model = {"type": "BPE", "vocab": vocabulary}
    match _model(header):
        case "gpt2":
            description, adds_bos = _byte_level(header, model)
        case "llama" | "gemma4":
            description, adds_bos = _sentencepiece(header, model, tokens, types), True
        case "bert":
            tokens = [_as_word_piece(*each) for each in zip(tokens, types, strict=True)]
            description, adds_bos = _word_pieces(header, tokens), True
        case other:
            raise CheckpointError(
                f"its vocabulary is of the kind {printable(other)!r}, and not gpt2, llama, "
                "gemma4 or bert. Name the model's original repository with --tokenizer."
            )
    # Phi-3's own tokenizer swallows the white space after most special tokens.
    name = header.get("general.name", str, "").lower()
    strips = "phi-3" in name or "phi3" in name
    description["added_tokens"] = [
        {"id": id, "content": token, "special": types[id] in _SPECIAL_TYPES}
        | {"single_word": False, "lstrip": False, "normalized": False}
        | {"rstrip": strips and token not in ("<unk>", "<s>", "<|endoftext|>")}
        for id, token in enumerate(tokens)
        if token and types[id] in _ADDED_TYPES
    ]
    return description, adds_bos


def _stated_merges(header: Header) -> list[tuple[str, str]]:
    merges = header.get("tokenizer.ggml.merges", list[str])
    # A space can be a merge's first character, and is then not the separator.
    return [(merge[: (at := merge.find(" ", 1))], merge[at + 1 :]) for merge in merges]


def _byte_level(header: Header, model: Json) -> tuple[Json, bool]:
    name = header.get("tokenizer.ggml.pre", str, "default")
    if name not in PRETOKENIZERS:
        raise CheckpointError(
            f"its pre-tokenizer {printable(name)!r} is not known. Name the model's original "
            "repository with --tokenizer."
        )
    if name == "default":
        logger.warning(
            "%s does not say how its text is split into words, so its tokens may differ from those "
            "of training. Name the model's original repository with --tokenizer.",
            header.path,
        )
    patterns, whole_words, adds_bos = PRETOKENIZERS[name]
    steps = [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        for pattern in patterns
    ]
    octets = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    octets |= {"use_regex": False}
    nfc = header.get("tokenizer.ggml.normalizer.nfc", bool, False)
    description = {
        "model": model | {"merges": _stated_merges(header), "ignore_merges": whole_words},
        "normalizer": {"type": "NFC"} if nfc else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*steps, octets]},
        "decoder": octets,
    }
    return description, adds_bos


def _sentencepiece(header: Header, model: Json, tokens: list[str], types: list[int]) -> Json:
    """Spaces are written as ▁, and a character that has no token as its bytes."""
    is_gemma4 = _model(header) == "gemma4"
    merges = _stated_merges(header) if is_gemma4 else _merges_by_score(header, tokens)
    normalizers = [{"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}]
    decoders: list[Json] = [{"type": "Replace", "pattern": {"String": _SPACE}, "content": " "}]
    decoders += [{"type": "ByteFallback"}, {"type": "Fuse"}]
    if header.get("tokenizer.ggml.add_space_prefix", bool, not is_gemma4):
        normalizers.append({"type": "Prepend", "prepend": _SPACE})
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    unknown = _id(header, "unknown", tokens)
    model |= {"merges": merges, "byte_fallback": True}
    return {
        "model": model | {"unk_token": None if unknown is None else tokens[unknown]},
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "decoder": {"type": "Sequence", "decoders": decoders},
    }


def _as_word_piece(token: str, kind: int) -> str:
    """The converter marks the start of a word, where WordPiece marks the rest."""
    if kind in _SPECIAL_TYPES:
        return token
    return token.removeprefix(_SPACE) if token.startswith(_SPACE) else f"##{token}"


def _word_pieces(header: Header, tokens: list[str]) -> Json:
    model = {"type": "WordPiece", "vocab": {token: id for id, token in enumerate(tokens)}}
    unknown = {"unk_token": tokens[_id(header, "unknown", tokens) or 0]}
    lowercase = header.get("tokenizer.ggml.normalizer.lowercase", bool, True)
    strips = header.get("tokenizer.ggml.normalizer.strip_accents", bool, lowercase)
    normalizer = {"type": "BertNormalizer", "clean_text": True, "handle_chinese_chars": True}
    return {
        "model": model
        | unknown
        | {"continuing_subword_prefix": "##", "max_input_chars_per_word": 100},
        "normalizer": normalizer | {"lowercase": lowercase, "strip_accents": strips},
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
    }


def _merges_by_score(header: Header, tokens: list[str]) -> list[tuple[str, str]]:
    """SentencePiece joins the two neighbours that make the token with the highest score."""
    scores, known = header.get("tokenizer.ggml.scores", list[float]), set(tokens)
    ranked = sorted(zip(tokens, scores, strict=False), key=lambda pair: -pair[1])
    return [
        (token[:cut], token[cut:])
        for token, _ in ranked
        for cut in range(len(token) - 1, 0, -1)
        if token[:cut] in known and token[cut:] in known
    ]
