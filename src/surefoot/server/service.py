"""What every protocol is translated into: requests to one engine, under the server's options."""

import copy
import time
import uuid
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, Self, cast

from msgspec import Meta

from surefoot.core.errors import InvalidRequest
from surefoot.frontend.parsers import ReplyFormat, ReplyPlan
from surefoot.frontend.requests.group import RequestGroup
from surefoot.frontend.requests.inputs import Adapter, Request
from surefoot.frontend.requests.params import RequestOutputKind, SamplingParams
from surefoot.frontend.requests.processor import require_generator
from surefoot.frontend.supervision.supervised import OutputStream, SupervisedEngine
from surefoot.frontend.text.template import Chat
from surefoot.server.chat.conversation import Conversation
from surefoot.server.chat.store import ResponseStore
from surefoot.server.config import ServerConfig
from surefoot.server.http.context import note_stream
from surefoot.server.http.errors import ApiError
from surefoot.server.pooling.client_ids import ClientIds

MAX_PROMPTS = 2048  # In one request.

Label = Annotated[str, Meta(max_length=512)]  # A request's id, which each chunk repeats.


class Rate:
    """How fast a total grows, from one reading to the next that is at least a second later."""

    def __init__(self) -> None:
        self._time, self._total, self._rate = time.monotonic(), 0, 0.0

    def at(self, total: int) -> float:
        now = time.monotonic()
        if now - self._time >= 1:
            self._rate = (total - self._total) / (now - self._time)
            self._time, self._total = now, total
        return self._rate


class Service:
    def __init__(self, engine: SupervisedEngine, config: ServerConfig) -> None:
        self.engine = engine
        self.config = config
        self.names = config.served_model_names or (engine.info.config.model,)
        self.name = self.names[0]
        self.adapter: Adapter | None = None  # See `for_model`.
        self.takes_images = engine.image_list().placeholder is not None
        self.started = int(time.time())
        self.throughputs = [Rate() for _ in range(engine.info.config.data_parallel_size)]
        self.responses = ResponseStore()
        self.client_ids = ClientIds(engine.tokenizer, config.tiktoken_file)
        self._reply_format = ReplyFormat(
            engine.tokenizer.hf,
            engine.tokenizer.chat_template,
            config.tool_call_parser,
            config.reasoning_parser,
            config.constrain_tool_calls,
        )

    def for_model(self, name: str, lora_path: str | None = None) -> Self:
        """For an adapter, a copy that gives it to every request, and names it in replies."""
        adapters = self.engine.adapters.named
        bases = ("", "default", *self.names)  # "default" is what SGLang's examples send.
        # SGLang spells an adapter as "base:adapter".
        spellings = [name, *(name[len(b) + 1 :] for b in bases if name.startswith(f"{b}:"))]
        adapter = next(filter(None, map(adapters.get, spellings)), None)
        if not adapter and name not in bases:
            served = ", ".join(f"`{served}`" for served in (*self.names, *adapters))
            message = f"The model `{name}` does not exist. This server has {served}."
            raise ApiError(404, message, "model")
        if not (adapter := adapter or self.adapter_named(lora_path)):
            return self
        chosen = copy.copy(self)
        chosen.name, chosen.adapter = adapter.name, adapter
        return chosen

    def adapter_named(self, lora_path: str | None) -> Adapter | None:
        """Despite its name, SGLang's field holds the name of an adapter that is loaded."""
        adapter = self.engine.adapters.named.get(lora_path or "")
        if lora_path and not adapter:
            raise InvalidRequest(f"The adapter `{lora_path}` is not loaded.", "lora_path")
        return adapter

    def fingerprint(self, stream: OutputStream) -> str:
        """An adapter's name may come to stand for other weights, so its hash is added."""
        return stream.weights.fingerprint + (f"_{self.adapter.digest[:12]}" if self.adapter else "")

    def params(self, stream: bool, **given: Any) -> SamplingParams:
        """What a request gave (None is not given), over the model's defaults."""
        settings: dict[str, Any] = {"max_tokens": None} | self.engine.default_sampling_params
        settings |= {name: value for name, value in given.items() if value is not None}
        return SamplingParams(**settings, flat_logprobs=True, output_kind=output_kind(stream))

    async def submit(self, requests: Sequence[Request]) -> OutputStream:
        if self.adapter:
            requests = [replace(request, adapter=self.adapter) for request in requests]
        note_stream(stream := await self.engine.submit(requests, self.config.stream_interval))
        return stream

    async def converse(
        self,
        conversation: Conversation,
        params: SamplingParams,
        id: str,
        *,
        add_special_tokens: bool = False,
        cache_salt: str | None = None,
        priority: int = 0,
    ) -> tuple[OutputStream, ReplyPlan]:
        """Submit a chat. The plan makes the parsers of its replies."""
        require_generator(self.engine.info)  # Or it would be told that it lacks a chat template.
        tools, choice = conversation.callable_tools(), conversation.tool_choice
        wanted = tools, choice, conversation.parallel_tool_calls, params.structured_outputs

        def prepare() -> tuple[RequestGroup, ReplyPlan]:
            text, images = self.engine.render(self._chat(conversation))
            plan = self._reply_format.plan(
                text,
                *wanted,
                conversation.separate_reasoning,
                conversation.effort,
                None if conversation.thinking_budget < 0 else conversation.thinking_budget,
            )
            planned = replace(
                params, structured_outputs=plan.constraint, keep_token_ids=plan.keep_token_ids
            )
            request = Request(text, planned, id, add_special_tokens, cache_salt, priority)
            request = replace(
                request,
                thinking_budget=plan.thinking_budget,
                reasoning=plan.reasoning,
                adapter=self.adapter,
                images=images,
            )
            return self.engine.process([request], self.config.stream_interval), plan

        group, plan = await self.engine.prepare(prepare, conversation.has_images())
        note_stream(stream := self.engine.admit(group))
        return stream, plan

    async def tokenize(self, prompt: str | Conversation, special: bool | None = None) -> list[int]:
        if isinstance(prompt, str):
            return await self.engine.tokenize(prompt, special)
        return await self.engine.tokenize(self._chat(prompt), special, prompt.has_images())

    def _chat(self, conversation: Conversation) -> Chat:
        return conversation.chat(self.config)


def output_kind(stream: bool) -> RequestOutputKind:
    return RequestOutputKind.DELTA if stream else RequestOutputKind.FINAL_ONLY


def new_id(prefix: str = "") -> str:
    return prefix + uuid.uuid4().hex


def split_prompts(given: str | list[int | str | list[int]], param: str) -> list[str | list[int]]:
    """OpenAI's form of one prompt or several, each as text or as token ids."""
    if isinstance(given, str):
        return [given]
    kinds = set(map(type, given))
    if kinds == {int}:
        return [cast(list[int], given)]
    if int in kinds:
        raise InvalidRequest(f"`{param}` mixes single token ids with whole prompts.", param)
    check_prompt_count(len(given), param)
    return cast(list[str | list[int]], given)


def check_prompt_count(count: int, param: str) -> None:
    if not 1 <= count <= MAX_PROMPTS:
        raise InvalidRequest(f"`{param}` must hold 1 to {MAX_PROMPTS} prompts, not {count}.", param)
