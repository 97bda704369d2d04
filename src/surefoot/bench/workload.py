"""What the servers are asked to do, and what is recorded of it."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from surefoot.core.errors import SurefootError

Count = Annotated[int, Meta(ge=1)]
Amount = Annotated[int, Meta(ge=0)]


class BenchError(SurefootError):
    """A measurement could not be made."""


class Workload(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    name: str = ""
    streams: Count = 1
    requests: Count | None = None  # Conversations per round; one per stream if unset.
    rounds: Count = 6  # The fewest that give a 95% interval for a median.
    warmup: Amount = 1
    output_tokens: Count = 128
    ignore_eos: bool = True
    temperature: Annotated[float, Meta(ge=0)] = 0.0
    api: Literal["chat", "completions"] | None = None
    prompt_tokens: Count | None = None
    max_prompt_tokens: Count | None = None
    system_tokens: Amount = 0
    turns: Count = 1

    def __post_init__(self) -> None:
        if self.api == "completions" and (self.turns > 1 or self.system_tokens):
            raise ValueError("turns and system-tokens need api=chat")
        if self.conversations < self.streams:
            raise ValueError(f"{self.requests} requests cannot fill {self.streams} streams")

    @property
    def conversations(self) -> int:
        return self.requests or self.streams

    @property
    def is_chat(self) -> bool:
        if self.api:
            return self.api == "chat"
        # A template adds tokens of its own, so an exact length is sent as ids.
        return self.prompt_tokens is None or self.turns > 1 or self.system_tokens > 0

    @property
    def title(self) -> str:
        parts = [
            f"{self.streams} streams" if self.streams > 1 else "1 stream",
            self.system_tokens and f"{self.system_tokens}-token system prompt",
            self.prompt_tokens and f"{self.prompt_tokens} tokens in",
            f"{'' if self.ignore_eos else 'up to '}{self.output_tokens} tokens out"
            if self.output_tokens > 1
            else "1 token out",
            self.turns > 1 and f"{self.turns} turns",
            f"temperature {self.temperature:g}" if self.temperature else "greedy",
        ]
        return self.name or ", ".join(part for part in parts if isinstance(part, str))

    def sampling(self, seed: int) -> dict[str, Any]:
        """Every setting is spelt out, since each server has defaults of its own."""
        return {
            "max_tokens": self.output_tokens,
            "ignore_eos": self.ignore_eos,
            "temperature": self.temperature,
            "seed": seed,
            "top_k": -1,
            "top_p": 1.0,
            "min_p": 0.0,
            "presence_penalty": 0.0,
            "frequency_penalty": 0.0,
            "repetition_penalty": 1.0,
            "repeat_penalty": 1.0,  # llama-server's name for it.
        }


class Conversation(Struct, frozen=True):
    """What one stream sends, turn after turn. Every server gets the same."""

    category: str
    turns: list[str]
    seed: int
    system: str | None = None
    token_ids: list[int] | None = None  # Sent to completions in place of the text.


class Timing(Struct, frozen=True, kw_only=True):
    """One reply. Times are seconds since its request was sent."""

    category: str
    first_token: float
    last_token: float
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    later_tokens: int  # Those that came after the first chunk.
    accepted_tokens: int | None  # Those that speculation gave, if the server says.


class Round(Struct, frozen=True):
    """One server's turn at one set of conversations."""

    seconds: float
    replies: list[Timing]
