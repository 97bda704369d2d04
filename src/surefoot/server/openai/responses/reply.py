"""A reply as a response of the Responses API, and as its events."""

from collections.abc import Callable, Iterator, Mapping
from itertools import count
from typing import Any

from surefoot.frontend.parsers import ReplyPlan
from surefoot.frontend.requests.outputs import CompletionOutput, RequestOutput
from surefoot.frontend.text.template import arguments_as_object
from surefoot.server.chat.blocks import Block, BlockReply, made_by
from surefoot.server.http.encoding import Json
from surefoot.server.http.errors import ApiError, openai_error
from surefoot.server.openai.responses.history import item_id
from surefoot.server.openai.responses.toolset import BUILT_IN, Origin
from surefoot.server.service import Service

# For each kind of item that streams: the prefix of its id, its events, and the key of its text.
_STREAMED = {
    "thinking": ("rs", "response.reasoning_text", "text"),
    "text": ("msg", "response.output_text", "text"),
    "function": ("fc", "response.function_call_arguments", "arguments"),
    "custom": ("ctc", "response.custom_tool_call_input", "input"),
}


class ResponseReply(BlockReply):
    """`pending` is the response before any output. `store` says whether it kept the final one."""

    def __init__(
        self,
        service: Service,
        plan: ReplyPlan,
        pending: Json,
        origins: Mapping[str, Origin],
        store: Callable[[Json], bool],
    ) -> None:
        super().__init__(service, plan)
        self._pending = pending
        self._origins = origins
        self._store = store
        self._items: list[Json] = []
        self._numbers = count()

    def frame(self, event: Json) -> bytes:
        return super().frame(event | {"sequence_number": next(self._numbers)})

    def began(self, output: RequestOutput) -> Iterator[Json]:
        yield {"type": "response.created", "response": self._pending}
        yield {"type": "response.in_progress", "response": self._pending}

    def opened(self, block: Block) -> Iterator[Json]:
        if self._kind(block) in _STREAMED:
            yield _item_event("added", block, self._item(block, "in_progress", []))
        if block.kind != "call":
            yield self._event(block, "response.content_part.added", part=_part(block))

    def grew(self, block: Block, text: str) -> Iterator[Json]:
        if streamed := _STREAMED.get(self._kind(block)):
            event = self._event(block, f"{streamed[1]}.delta", delta=text)
            yield event | {"logprobs": []} if block.kind == "text" else event

    def closed(self, block: Block, whole: bool) -> Iterator[Json]:
        item = self._item(block, "completed" if whole else "incomplete", [_part(block)])
        if not (streamed := _STREAMED.get(self._kind(block))):
            if not whole:  # A built-in call cannot hold broken JSON, and the client would run it.
                return
            yield _item_event("added", block, item)
        elif block.kind == "call":
            done = self._event(block, f"{streamed[1]}.done", name=item["name"])
            yield done | {streamed[2]: block.text}
        else:
            yield self._event(block, f"{streamed[1]}.done", text=block.text, logprobs=[])
            yield self._event(block, "response.content_part.done", part=_part(block))
        self._items.append(item)
        yield _item_event("done", block, item)

    async def result(self, output: RequestOutput, last: CompletionOutput) -> Json:
        thought = "".join(block.text for block in self.blocks if block.kind == "thinking")
        thought_tokens = len(await self.service.tokenize(thought, False)) if thought else 0
        prompt_tokens = len(output.prompt_token_ids)
        cut = last.finish_reason == "length"
        response = self._pending | {
            "status": "incomplete" if cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "output": self._items,
            **made_by(last),
            "usage": {
                "input_tokens": prompt_tokens,
                "input_tokens_details": {
                    "cached_tokens": output.num_cached_tokens,
                    "cache_write_tokens": 0,
                },
                "output_tokens": last.num_tokens,
                "output_tokens_details": {"reasoning_tokens": min(thought_tokens, last.num_tokens)},
                "total_tokens": prompt_tokens + last.num_tokens,
            },
        }
        return response | {"store": self._store(response)}

    def ended(self, result: Json) -> Iterator[Json]:
        yield {"type": f"response.{result['status']}", "response": result}

    def failed(self, error: ApiError) -> Iterator[Json]:
        # The protocol's event is flat, but the `openai` client raises only for a nested `error`.
        nested = openai_error(error)
        flat = {"code": nested["error"]["type"], "message": error.text, "param": error.param}
        yield {"type": "error"} | flat | nested
        # Codex shows only this one's message, and retries unless the prompt is at fault.
        cause = {"code": "invalid_prompt" if error.status < 500 else "server_error"}
        failure = {"status": "failed", "error": cause | {"message": error.text}}
        yield {"type": "response.failed", "response": self._pending | failure}

    def _origin(self, block: Block) -> Origin:
        return self._origins.get(block.name) or Origin("function", block.name)

    def _kind(self, block: Block) -> str:
        return self._origin(block).type if block.kind == "call" else block.kind

    def _id(self, block: Block) -> str:
        prefix = _STREAMED.get(self._kind(block), _STREAMED["function"])[0]
        return item_id(prefix, self._pending["id"], block.index)

    def _event(self, block: Block, type: str, **fields: Any) -> Json:
        event = {"type": type, "item_id": self._id(block), "output_index": block.index}
        return event | ({} if block.kind == "call" else {"content_index": 0}) | fields

    def _item(self, block: Block, status: str, parts: list[Json]) -> Json:
        item: Json = {"id": self._id(block), "status": status}
        if block.kind == "thinking":
            return {"type": "reasoning", **item, "summary": [], "content": parts}
        if block.kind == "text":
            return {"type": "message", **item, "role": "assistant", "content": parts}
        item["call_id"] = block.call_id
        origin = self._origin(block)
        if built_in := BUILT_IN.get(origin.type):
            item[built_in.arguments_key] = built_in.defaults | arguments_as_object(block.text)
            execution = {"execution": "client"} if origin.type == "tool_search" else {}
            return {"type": f"{origin.type}_call", **item, **execution}
        item["name"] = origin.name
        if origin.namespace:
            item["namespace"] = origin.namespace
        if origin.type == "custom":
            return {"type": "custom_tool_call", **item, "input": block.text}
        return {"type": "function_call", **item, "arguments": block.text}


def _item_event(change: str, block: Block, item: Json) -> Json:
    return {"type": f"response.output_item.{change}", "output_index": block.index, "item": item}


def _part(block: Block) -> Json:
    if block.kind == "thinking":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": []}
