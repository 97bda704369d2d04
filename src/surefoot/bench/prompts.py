"""The benchmark's prompts. None is used twice, so a prefix cache cannot skew the figures."""

import itertools
import logging
from collections import defaultdict, deque
from random import Random
from typing import Any, NamedTuple, Protocol

from surefoot.bench.workload import Conversation, Workload
from surefoot.system.prompt_files import Prompt

logger = logging.getLogger(__name__)

GENERATED = "generated"
_UNSORTED = "uncategorized"

_TASKS = [
    "Write a short story in which",
    "Write a news report on the day that",
    "Explain to a child why",
    "List the possible reasons why",
    "Write a letter to a friend about how",
    "Describe what might happen after",
]
_PEOPLE = "baker sailor doctor farmer pilot teacher miner judge painter nurse tailor guard"
_TRAITS = "tired young curious famous careful stubborn cheerful quiet wealthy nervous"
_DEEDS = "repaired sold found painted lost borrowed measured hid opened studied carried built"
_THINGS = "clock boat map engine piano bridge lantern ledger telescope wagon radio gate"
_PLACES = "harbour market desert library station forest village factory museum island"
_FOLLOW_UP = "Now say the same in other words, and add an example."


class _Script(NamedTuple):
    """The client's side of a conversation."""

    category: str
    turns: tuple[str, ...]
    system: str = ""


class Tokenizer(Protocol):
    def tokenize(self, text: str) -> list[int]: ...
    def detokenize(self, tokens: list[int]) -> str: ...


def _script(prompt: Prompt) -> _Script:
    """The server writes the answers, so those that a file's conversation holds are left out."""

    def texts(*roles: str) -> list[str]:
        return [_text(m.get("content")) for m in prompt.messages if m["role"] in roles]

    system = "\n\n".join(texts("system", "developer"))
    return _Script(prompt.category or _UNSORTED, (*texts("user"), *prompt.later_turns), system)


def _text(content: Any) -> str:
    if isinstance(content, list):
        return "\n".join(str(p.get("text", "") if isinstance(p, dict) else p) for p in content)
    return str(content or "")


class PromptSource:
    """Hands out a file's prompts, taking its categories in turn, and then generated ones."""

    def __init__(self, prompts: list[Prompt], seed: int) -> None:
        self._random = Random(seed)
        self._serial = itertools.count(self._random.randrange(10**6))
        if any(prompt.tools for prompt in prompts):
            logger.warning("The benchmark sends the prompts without their tools.")
        unique = list({(s.system, s.turns[0]): s for s in map(_script, prompts)}.values())
        self._random.shuffle(unique)
        by_category = defaultdict(list)
        for prompt in unique:
            by_category[prompt.category].append(prompt)
        in_turn = itertools.chain(*itertools.zip_longest(*by_category.values()))
        self._unused = deque(filter(None, in_turn))

    def next_round(
        self, workload: Workload, tokenizer: Tokenizer, *, warmup: bool = False
    ) -> list[Conversation]:
        """One round's conversations. A warm-up uses none of the file's prompts."""
        shared = ""
        if workload.system_tokens:
            shared = tokenizer.detokenize(self._filler(workload.system_tokens, tokenizer))
        conversations = []
        for _ in range(workload.conversations):
            prompt = self._unused.popleft() if self._unused and not warmup else self._generate()
            turns = [*prompt.turns, *[_FOLLOW_UP] * workload.turns][: workload.turns]
            system = "\n\n".join(filter(None, (shared, prompt.system))) or None
            if system and not workload.is_chat:  # A completion has no place of its own for it.
                turns[0], system = f"{system}\n\n{turns[0]}", None
            ids = self._fit(turns[0], workload, tokenizer)
            if ids is not None:
                turns[0] = tokenizer.detokenize(ids)
            seed = self._random.randrange(2**31)
            conversations.append(Conversation(prompt.category, turns, seed, system, ids))
        return conversations

    def _fit(self, text: str, workload: Workload, tokenizer: Tokenizer) -> list[int] | None:
        """The text's tokens at the length that the workload asks for; None if it may stay."""
        limit = workload.prompt_tokens or workload.max_prompt_tokens
        if limit is None:
            return None
        ids = tokenizer.tokenize(text)
        if len(ids) > limit:
            # The instruction stands at one end or the other, so the middle goes.
            return ids[: limit - limit // 2] + ids[len(ids) - limit // 2 :]
        if workload.prompt_tokens:
            return self._filler(limit - len(ids), tokenizer) + ids
        return None

    def _filler(self, length: int, tokenizer: Tokenizer) -> list[int]:
        ids: list[int] = []
        while len(ids) < length:
            events = " ".join(f"Then {self._event()}." for _ in range(length // 10 + 1))
            ids += tokenizer.tokenize(f"{self._label()} {events}")
        return ids[:length]

    def _generate(self) -> _Script:
        task = self._random.choice(_TASKS)
        return _Script(GENERATED, (f"{self._label()} {task} {self._event()}.",))

    def _label(self) -> str:
        # The fastest-changing digit comes first, so that no two texts share a long prefix.
        return f"{str(next(self._serial))[::-1]}."

    def _event(self) -> str:
        lists = (_TRAITS, _PEOPLE, _DEEDS, _THINGS, _PLACES)
        return "a {} {} {} the {} near the {}".format(
            *(self._random.choice(words.split()) for words in lists)
        )
