"""Text into tokens, and each token's bytes."""

import contextlib
import functools
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from surefoot.core.errors import CheckpointError, InvalidRequest
from surefoot.frontend.requests.params import require_ids
from surefoot.frontend.text.image_marks import ImageList
from surefoot.frontend.text.special_tokens import SEPARATOR, PlainSpecialTokens
from surefoot.frontend.text.template import Chat, ChatRenderer

_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
# A byte-level vocabulary writes printable bytes as themselves, and the others from U+0100 on.
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + i): byte for i, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}


class Tokenizer:
    """A transformers tokenizer, `hf`. All methods are safe to call from several threads."""

    def __init__(self, hf: Any) -> None:
        self.hf = hf
        self._renderer = ChatRenderer(hf)
        self._backend = hf.backend_tokenizer
        if self.cuts_or_pads:  # Left over from training.
            self._backend.no_truncation()
            self._backend.no_padding()
        vocabulary = self._backend.get_vocab()
        self.size: int = max(vocabulary.values()) + 1
        self.longest_token: int = max(map(len, vocabulary))  # No token has more characters.
        added = self._backend.get_added_tokens_decoder()
        self.special_ids = frozenset(id for id, token in added.items() if token.special)
        self.added_tokens = {token.content: id for id, token in added.items()}
        decoders = _decoder_types(self._backend)
        self.byte_level = "ByteLevel" in decoders
        self._byte_fallback = "ByteFallback" in decoders
        self._plain: PlainSpecialTokens | None = None
        # What a token decodes to in the middle of a text. Padding ids decode to nothing.
        self.token_bytes = functools.cache(self._token_bytes)
        self.token_text = functools.cache(self._token_text)

    @property
    def chat_template(self) -> str | None:
        """Of a model with several templates, the one that is used with tools."""
        template = self.hf.chat_template
        if isinstance(template, dict):
            template = template.get("tool_use") or template.get("default")
        return template or None

    @property
    def cuts_or_pads(self) -> bool:
        """A user's call of `hf` with such an option leaves it on, until the next call without."""
        return bool(self._backend.truncation or self._backend.padding)

    def to_json(self) -> str:
        return str(self._backend.to_str())

    def vocabulary(self) -> dict[int, str]:
        return {id: token for token, id in self._backend.get_vocab().items()}

    def keep_special_tokens_plain(self) -> None:
        """Tokenize chats' own text as plain text. Turn markers count as special tokens too."""
        text = self._sample_chat()
        tokens = [
            token
            for token, id in self.added_tokens.items()
            if id in self.special_ids or (len(token.strip()) > 1 and token in text)
        ]
        self._plain = PlainSpecialTokens(self.to_json(), tokens)

    @functools.cached_property
    def turn_marker(self) -> str | None:
        """The chat template's commonest special token, of those that always begin a new token."""
        added = self._backend.get_added_tokens_decoder().values()
        text, later_characters = self._sample_chat(), "".join(each.content[1:] for each in added)
        markers = [
            token.content
            for token in added
            if token.special
            and token.content in text
            and not (token.normalized or token.lstrip or token.single_word)
            and not re.match(r"[\s\w]", token.content)
            and token.content[0] not in later_characters
            and sum(other.content.startswith(token.content) for other in added) == 1
        ]
        return max(markers, key=text.count, default=None)

    def _sample_chat(self) -> str:
        turns = [{"role": role, "content": "."} for role in ("user", "assistant", "user")]
        with contextlib.suppress(InvalidRequest):  # There is no template, or it needs more.
            return self.render(Chat(turns, add_generation_prompt=False))
        return ""

    def render(self, chat: Chat, images: ImageList | None = None) -> str:
        """The text for `encode`. It may hold separators: see `special_tokens.py`."""
        return self._renderer.render(chat, self._plain.separate if self._plain else None, images)

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        backend = self._plain.backend if self._plain and SEPARATOR in text else self._backend
        # Unlike `encode`, the batch call releases the GIL.
        [encoding] = backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        ids: list[int] = encoding.ids
        if ids[:2] == [self.hf.bos_token_id] * 2 and encoding.special_tokens_mask[0]:
            del ids[0]  # The text has its own BOS, so a template has been applied to it.
        return ids

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = False) -> str:
        require_ids("tokens", ids, self.size)
        return str(self._backend.decode(list(ids), skip_special_tokens=skip_special_tokens))

    def is_raw_byte(self, id: int) -> bool:
        """Whether this is one of SentencePiece's tokens for characters that it does not know."""
        return id in self._raw_bytes

    @functools.cached_property
    def _raw_bytes(self) -> dict[int, bytes]:
        names = {f"<0x{byte:02X}>": byte for byte in range(256 if self._byte_fallback else 0)}
        ids = {self._backend.token_to_id(name): bytes([byte]) for name, byte in names.items()}
        return {id: byte for id, byte in ids.items() if id is not None}

    def _token_text(self, id: int) -> str:
        return self.token_bytes(id).decode(errors="replace")

    def _token_bytes(self, id: int) -> bytes:
        token: str | None = self._backend.id_to_token(id)
        if token is None:
            return b""
        if id in self._raw_bytes:
            return self._raw_bytes[id]
        if self.byte_level:
            is_bytes = all(character in _BYTE_OF for character in token)
            return bytes(map(_BYTE_OF.__getitem__, token)) if is_bytes else token.encode()
        # Decoders treat a text's first token apart, so another one goes before it.
        decoder = self._backend.decoder
        text: str = decoder.decode(["a", token])[1:] if decoder else f" {token}"
        return text.encode()


def _decoder_types(backend: Any) -> set[str]:
    if backend.decoder is None:
        return set()
    decoder = json.loads(backend.decoder.__getstate__())
    return {part["type"] for part in decoder.get("decoders", [decoder])}


def load_tokenizer(folder: Path, name: str) -> Tokenizer:
    try:
        return Tokenizer(_from_pretrained(folder))
    except Exception as error:  # `tokenizers` raises nothing more specific.
        cause = " ".join(str(error).split())
        raise CheckpointError(f"The tokenizer of {name} cannot be read: {cause}") from error


def _from_pretrained(folder: Path) -> Any:
    import transformers

    if folder.is_file():
        from surefoot.checkpoints.gguf.tokenizer import load_gguf_tokenizer

        return load_gguf_tokenizer(folder)
    # AutoTokenizer imports torch, at 4 s and 260 MB. It has corrections for SentencePiece
    # tokenizers, while a byte-level tokenizer.json says all that there is to know.
    if (folder / "tokenizer.json").is_file():
        hf = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
        if hf.eos_token and "ByteLevel" in _decoder_types(hf.backend_tokenizer):
            return hf
    # A bare tokenizer.model or tekken.json does not say that prompts start with BOS, as they must.
    settings: dict[str, Any] = {}
    described = ("tokenizer.json", "tokenizer_config.json", "vocab.json", "vocab.txt")
    if not any((folder / name).is_file() for name in described):
        settings["add_bos_token"] = True
        if (folder / "tekken.json").is_file():
            settings |= {"bos_token": "<s>", "eos_token": "</s>"}
    return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False, **settings)
