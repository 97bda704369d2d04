"""Text into tokens and back, in vLLM's shapes and SGLang's at once."""

import asyncio
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from msgspec import field
from starlette.responses import Response

from surefoot.core.errors import InvalidRequest
from surefoot.frontend.requests.cancellation import check_cancelled
from surefoot.frontend.requests.params import require_ids
from surefoot.frontend.text.detokenizer import Detokenizer
from surefoot.server.chat.conversation import Conversation, Message
from surefoot.server.chat.tool_definitions import ChatTool
from surefoot.server.http.bodies import Body
from surefoot.server.http.encoding import json_response
from surefoot.server.http.routes import Route
from surefoot.server.service import Service

_BATCH = 4096


class TokenizeBody(Body, kw_only=True):
    refused: ClassVar[Mapping[str, str]] = {"chat_template": "start the server with it instead"}

    model: str = ""
    prompt: str | None = None
    messages: list[Message] | None = None
    tools: Sequence[ChatTool] = ()
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: bool | None = None
    return_token_strs: bool = False


class DetokenizeBody(Body, kw_only=True):
    model: str = ""
    tokens: list[int]
    skip_special_tokens: bool = False


async def tokenize(service: Service, body: TokenizeBody) -> Response:
    """The tokens of a prompt, or of a conversation under the chat template."""
    if (body.prompt is None) == (body.messages is None):
        raise InvalidRequest("Give either `prompt` or `messages`.", "prompt")
    engine = service.engine
    conversation = Conversation(
        body.messages or [],
        body.tools,
        variables=body.chat_template_kwargs,
        add_generation_prompt=body.add_generation_prompt,
        continue_final_message=body.continue_final_message,
    )
    source = conversation if body.prompt is None else body.prompt
    ids = await service.tokenize(source, body.add_special_tokens)
    spelt = None
    if body.return_token_strs:
        spelt = await asyncio.to_thread(engine.tokenizer.hf.convert_ids_to_tokens, ids)
    limit = engine.info.context_limit
    return json_response(
        {"tokens": ids, "count": len(ids), "max_model_len": limit, "token_strs": spelt}
    )


async def detokenize(service: Service, body: DetokenizeBody) -> Response:
    """The text of some tokens."""
    tokenizer = service.engine.tokenizer

    def decode() -> str:
        """In batches: the tokenizer's own `decode` holds the GIL, and takes 100 bytes a token."""
        require_ids("tokens", body.tokens, tokenizer.size)
        skipped = tokenizer.special_ids if body.skip_special_tokens else frozenset()
        text = Detokenizer(tokenizer, skipped)
        for start in range(0, len(body.tokens), _BATCH):
            check_cancelled()
            text.extend(body.tokens[start : start + _BATCH])
        text.finish()
        return text.read(0, text.length)

    text = await service.engine.prepare(decode)
    return json_response({"prompt": text, "text": text})


ROUTES = [
    Route(["POST"], ["/tokenize", "/v1/tokenize"], tokenize, TokenizeBody),
    Route(["POST"], ["/detokenize", "/v1/detokenize"], detokenize, DetokenizeBody),
]
