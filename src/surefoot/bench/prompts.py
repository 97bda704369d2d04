"""Prompts, from a file or generated. None is handed out twice, so no cache can help."""

import itertools
import re
from collections import defaultdict, deque
from pathlib import Path
from random import Random
from typing import Any, NamedTuple, Protocol

from surefoot.bench.workload import BenchError, Conversation, Workload
from surefoot.system.textfiles import json_records, read_text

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


class Prompt(NamedTuple):
    category: str
    turns: tuple[str, ...]


class Tokenizer(Protocol):
    def tokenize(self, text: str) -> list[int]: ...
    def detokenize(self, tokens: list[int]) -> str: ...


def read_prompts(path: Path) -> list[Prompt]:
    """The prompts of a JSON Lines file, or of a text file that has one on each line."""
    text = read_text(path)
    if path.suffix.lower() in (".json", ".jsonl", ".ndjson") or re.match(r'[\s\[]*\{\s*"', text):
        prompts = [_prompt(record, f"{path}, line {n},") for n, record in json_records(text)]
    else:
        lines = filter(None, map(str.strip, text.split("\n")))
        prompts = [Prompt(_UNSORTED, (line,)) for line in lines]
    if not prompts:
        raise BenchError(f"{path} holds no prompts.")
    return prompts


def _prompt(record: Any, where: str) -> Prompt:
    if isinstance(record, ValueError):
        raise BenchError(f"{where} is {record}.")
    fields = record if isinstance(record, dict) else {"prompt": record}
    turns = fields.get("turns") or fields.get("prompt") or fields.get("text")
    turns = turns if isinstance(turns, list) else [turns]
    if not all(isinstance(turn, str) and turn.strip() for turn in turns):
        raise BenchError(f'{where} needs "prompt" (text) or "turns" (a list of texts).')
    return Prompt(str(fields.get("category") or _UNSORTED), tuple(turns))


class PromptSource:
    """Deals a file's prompts, one category after another, and then generated ones."""

    def __init__(self, prompts: list[Prompt], seed: int) -> None:
        self._random = Random(seed)
        self._serial = itertools.count(self._random.randrange(10**6))
        unique = list({prompt.turns[0]: prompt for prompt in prompts}.values())
        self._random.shuffle(unique)
        by_category = defaultdict(list)
        for prompt in unique:
            by_category[prompt.category].append(prompt)
        in_turn = itertools.chain(*itertools.zip_longest(*by_category.values()))
        self._unused = deque(filter(None, in_turn))

    def deal(
        self, workload: Workload, tokenizer: Tokenizer, *, warmup: bool = False
    ) -> list[Conversation]:
        """One round's conversations. A warm-up spends none of the file's prompts."""
        system = None
        if workload.system_tokens:
            system = tokenizer.detokenize(self._filler(workload.system_tokens, tokenizer))
        conversations = []
        for _ in range(workload.conversations):
            prompt = self._unused.popleft() if self._unused and not warmup else self._generate()
            turns = [*prompt.turns, *[_FOLLOW_UP] * workload.turns][: workload.turns]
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

    def _generate(self) -> Prompt:
        task = self._random.choice(_TASKS)
        return Prompt(GENERATED, (f"{self._label()} {task} {self._event()}.",))

    def _label(self) -> str:
        # The fastest-changing digit comes first, so that no two texts share a long prefix.
        return f"{str(next(self._serial))[::-1]}."

    def _event(self) -> str:
        lists = (_TRAITS, _PEOPLE, _DEEDS, _THINGS, _PLACES)
        return "a {} {} {} the {} near the {}".format(
            *(self._random.choice(words.split()) for words in lists)
        )
