"""A reply as Anthropic's message, and as its events."""

from collections.abc import Iterator

from surefoot.frontend.parsers import ReplyPlan
from surefoot.frontend.requests.outputs import CompletionOutput, RequestOutput
from surefoot.frontend.text.template import arguments_as_object
from surefoot.server.chat.blocks import Block, BlockReply, made_by
from surefoot.server.http.encoding import Json
from surefoot.server.http.errors import ApiError, anthropic_error
from surefoot.server.service import Service


class MessageReply(BlockReply):
    def __init__(self, service: Service, plan: ReplyPlan, id: str, max_tokens: int) -> None:
        super().__init__(service, plan)
        self._id = id
        self._max_tokens = max_tokens

    def began(self, output: RequestOutput) -> Iterator[Json]:
        yield {"type": "message_start", "message": self._message(output, 0)}

    def opened(self, block: Block) -> Iterator[Json]:
        yield {"type": "content_block_start", "index": block.index, "content_block": _block(block)}

    def grew(self, block: Block, text: str) -> Iterator[Json]:
        kind, key = _DELTAS[block.kind]
        delta = {"type": kind, key: text}
        yield {"type": "content_block_delta", "index": block.index, "delta": delta}

    def closed(self, block: Block, whole: bool) -> Iterator[Json]:
        yield {"type": "content_block_stop", "index": block.index}

    async def result(self, output: RequestOutput, last: CompletionOutput) -> Json:
        message = self._message(output, last.num_tokens) | made_by(last)
        if last.finish_reason == "length":
            context = self.service.engine.info.context_limit
            room = context - len(output.prompt_token_ids)
            is_full = room <= last.num_tokens < self._max_tokens
            reason = "model_context_window_exceeded" if is_full else "max_tokens"
            return message | {"stop_reason": reason}
        if self.parser.calls and not self.parser.has_cut_call:
            return message | {"stop_reason": "tool_use"}
        if isinstance(last.stop_reason, str):
            return message | {"stop_reason": "stop_sequence", "stop_sequence": last.stop_reason}
        return message | {"stop_reason": "end_turn"}

    def ended(self, result: Json) -> Iterator[Json]:
        delta = {key: result[key] for key in ("stop_reason", "stop_sequence")}
        totals = {key: result[key] for key in ("usage", "weight_version")}
        yield {"type": "message_delta", "delta": delta, **totals}
        yield {"type": "message_stop"}

    def failed(self, error: ApiError) -> Iterator[Json]:
        yield anthropic_error(error)

    def _message(self, output: RequestOutput, generated: int) -> Json:
        return {
            "id": self._id,
            "type": "message",
            "role": "assistant",
            "model": self.service.name,
            "content": [_block(block) for block in self.blocks],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": {
                # Here, unlike in OpenAI's protocol, the input's counts add up to the prompt.
                "input_tokens": len(output.prompt_token_ids) - output.num_cached_tokens,
                "cache_read_input_tokens": output.num_cached_tokens,
                "cache_creation_input_tokens": 0,
                "output_tokens": generated,
            },
        }


_DELTAS = {
    "thinking": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


def _block(block: Block) -> Json:
    match block.kind:
        case "thinking":
            return {"type": "thinking", "thinking": block.text, "signature": ""}
        case "text":
            return {"type": "text", "text": block.text}
        case "call":
            input = arguments_as_object(block.text)
            return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": input}
