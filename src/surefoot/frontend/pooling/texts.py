"""Tokenizes a text, or a query with a document, and cuts it to a length if that is asked for."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from surefoot.core.errors import InvalidRequest, PromptTooLong
from surefoot.core.pooling import Pooler
from surefoot.frontend.pooling.types import PoolingParams
from surefoot.frontend.requests.cancellation import check_cancelled
from surefoot.frontend.requests.params import require_unicode
from surefoot.frontend.requests.processor import (
    CUT_TOKENS,
    MAX_CHARACTERS,
    MAX_CHARACTERS_PER_TOKEN,
)
from surefoot.frontend.text.tokenizer import Tokenizer


class Encoded(NamedTuple):
    ids: list[int]
    second_segment: int | None = None


class TextEncoder:
    def __init__(self, tokenizer: Tokenizer, pooler: Pooler, context: int) -> None:
        self._tokenizer = tokenizer
        self._backend = tokenizer.hf.backend_tokenizer
        self._pooler = pooler
        self._context = context
        own = tokenizer.chat_template or ""
        # A reranker's template picks its two messages by their roles.
        self._template = own if re.search("""["']query["']""", own) else pooler.pair_template

    def limit(self, params: PoolingParams) -> int | None:
        """The length to which inputs are cut, if they are."""
        asked = params.truncate_prompt_tokens
        if asked is None and not (params.max_tokens_per_query or params.max_tokens_per_doc):
            return None
        return self._context if asked in (None, -1) else min(asked or 0, self._context)

    def encode(
        self, texts: Sequence[str], params: PoolingParams, special: bool, caps: Sequence[int | None]
    ) -> Encoded:
        """One text or a pair, each cut to its cap. The tokenizer's own tokens are never cut."""
        left, limit = params.truncation_side == "left", self.limit(params)
        texts = [self._enough(text, left, limit is not None) for text in texts]
        given = texts[0] if len(texts) == 1 else tuple(texts)
        [encoding] = self._backend.encode_batch([given], add_special_tokens=special)
        ids, types, owners = encoding.ids, encoding.type_ids, encoding.sequence_ids
        if limit is not None:
            places = [[i for i, of in enumerate(owners) if of == n] for n in range(len(texts))]
            room = _room(limit, owners.count(None), len(texts))
            dropped = set()
            for own, kept in zip(places, _longest_first(places, caps, room), strict=True):
                dropped.update(own[: len(own) - kept] if left else own[kept:])
            ids = [id for i, id in enumerate(ids) if i not in dropped]
            types = [type for i, type in enumerate(types) if i not in dropped]
        return Encoded(ids, types.index(1) if self._pooler.encoder and 1 in types else None)

    def encode_pair(self, query: str, document: str, params: PoolingParams) -> Encoded:
        caps = params.max_tokens_per_query, params.max_tokens_per_doc
        # Clients of vLLM often write the template into the two texts themselves.
        if self._template is None or query.startswith("<|im_start|>"):
            if params.instruction:
                raise InvalidRequest(
                    "This input has no template for an instruction.", "instruction"
                )
            if self._template:
                return self.encode([query + document], params, True, [None])
            return self.encode([query, document], params, True, caps)

        limit, left = self.limit(params), params.truncation_side == "left"
        texts = [self._enough(text, left, limit is not None) for text in (query, document)]
        if limit is None:
            return self._through_template(texts, params)
        parts = [self._tokenizer.encode(text, False) for text in texts]

        def cut(text: str, ids: list[int], kept: int) -> str:
            if kept == len(ids):
                return text
            return self._tokenizer.decode(ids[len(ids) - kept :] if left else ids[:kept])

        # Tokens may merge where a text meets the template, so the room is found by trying.
        room = limit
        while True:
            lengths = _longest_first(parts, caps, room)
            encoded = self._through_template(list(map(cut, texts, parts, lengths)), params)
            if len(encoded.ids) <= limit:
                return encoded
            room = _room(limit, len(encoded.ids) - sum(lengths), 2)

    def too_long(self, size: str) -> PromptTooLong:
        return PromptTooLong(
            f"The input has {size}, but this model's maximum context length is {self._context} "
            "tokens. Shorten it, or set truncate_prompt_tokens to -1 to have it cut.",
            "prompt",
        )

    def _through_template(self, texts: Sequence[str], params: PoolingParams) -> Encoded:
        prompts = self._pooler.prompts
        instruction = params.instruction or prompts.get(self._pooler.default_prompt or "")
        turns = zip(("system", "query", "document"), (instruction or None, *texts), strict=True)
        messages = [{"role": role, "content": text} for role, text in turns if text is not None]
        try:
            text = self._tokenizer.hf.apply_chat_template(
                messages,
                chat_template=self._template,
                tokenize=False,
                add_generation_prompt=True,
                **({"instruction": instruction} if instruction else {}),
            )
        except Exception as error:  # A template is a program, and may raise anything.
            raise InvalidRequest(f"The template refused this pair: {error}"[:300]) from None
        return Encoded(self._tokenizer.encode(self._enough(text, False, False), False))

    def _enough(self, text: str, left: bool, cuts: bool) -> str:
        """The text, or a part of it that overfills the context. Tokenizing takes much memory."""
        require_unicode("prompt", text)
        size = (self._context + CUT_TOKENS) * MAX_CHARACTERS_PER_TOKEN
        while len(text) > size:
            check_cancelled()
            part = text[-size:] if left else text[:size]
            overfills = len(self._tokenizer.encode(part, False)) > self._context + CUT_TOKENS
            if overfills or size >= MAX_CHARACTERS:
                if not cuts:
                    raise self.too_long(f"{len(text)} characters")
                text = part
            size *= 2
        return text.lower() if self._pooler.lower_case else text


def _room(limit: int, fixed: int, texts: int) -> int:
    if limit < fixed + texts:
        raise InvalidRequest(
            f"An input cannot be cut to {limit} tokens: the model adds {fixed} of its own.",
            "truncate_prompt_tokens",
        )
    return limit - fixed


def _longest_first(parts: list[list[int]], caps: Sequence[int | None], room: int) -> list[int]:
    """The lengths after tokens have been taken from the longer text, as in transformers."""
    lengths = [len(part[:cap]) for part, cap in zip(parts, caps, strict=True)]
    if len(lengths) == 1:
        return [min(lengths[0], room)]
    shorter = min(*lengths, room // 2)
    longer = min(max(lengths), room - shorter)
    return [longer, shorter] if lengths[0] > lengths[1] else [shorter, longer]
