"""Prompt files: plain text, or JSON of prompts or conversations in the usual datasets' shapes."""

import json
import logging
import re
from pathlib import Path
from typing import Any, NamedTuple

from surefoot.core.errors import ConfigError
from surefoot.system.textfiles import json_records, read_text

logger = logging.getLogger(__name__)

_CONVERSATION_KEYS = ("messages", "conversations", "conversation")
_TEXT_KEYS = ("prompt", "instruction", "question", "turns", "text", "input")
_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant"}


class Prompt(NamedTuple):
    messages: list[dict[str, Any]]  # They end where the target is to answer.
    tools: list[Any] | None = None
    origin: str = ""  # For errors.


def read_prompts(path: Path) -> list[Prompt]:
    """The file's distinct prompts, in its order."""
    text = read_text(path)
    if path.suffix.lower() in (".csv", ".tsv"):
        raise ConfigError(
            f"{path} is a table. Save its prompts as JSON Lines, or one on each line."
        )
    if path.suffix.lower() in (".json", ".jsonl", ".ndjson") or re.match(r'[\s\[]*\{\s*"', text):
        found = [_prompt(record, f"{path}, line {n}") for n, record in json_records(text)]
        prompts = [prompt for prompt in found if prompt]
        if len(prompts) < len(found):
            logger.warning("Skipping %d empty prompts in %s.", len(found) - len(prompts), path)
    else:
        lines = enumerate((line.strip("\ufeff\x1a").strip() for line in text.split("\n")), 1)
        prompts = [Prompt([user(line)], None, f"{path}, line {n}") for n, line in lines if line]
    distinct = {json.dumps(prompt[:2], sort_keys=True): prompt for prompt in prompts}
    if len(distinct) < 2:
        raise ConfigError(
            f"{path} holds {'one prompt' if distinct else 'no prompts'}. Training needs at least "
            "two, and gains from thousands. Without --prompts, the model writes its own."
        )
    return list(distinct.values())


def user(text: str) -> dict[str, Any]:
    return {"role": "user", "content": text}


def _prompt(record: Any, origin: str) -> Prompt | None:
    """None if it is empty, as a few are in most datasets."""
    if isinstance(record, ValueError):
        raise ConfigError(f"{origin}, is {record}.")
    fields = record if isinstance(record, dict) else {"prompt": record}
    if isinstance(fields.get("body"), dict):  # A line of a batch file.
        fields = fields["body"]
    keys = [key for key in _CONVERSATION_KEYS + _TEXT_KEYS if key in fields]
    key = next((key for key in keys if fields[key] and str(fields[key]).strip()), "")
    if keys and not key:
        return None
    given = fields.get(key)
    if isinstance(given, list) and given and isinstance(given[0], str):
        given = given[0]  # Later turns follow answers that the file does not have.

    if isinstance(given, str):
        extra = fields.get("input") or fields.get("context") if key == "instruction" else None
        messages = [user(f"{given}\n\n{extra}" if extra else given)]
    elif isinstance(given, list) and all(isinstance(message, dict) for message in given):
        messages = list(map(_message, given))
    else:
        raise ConfigError(f'{origin}, needs "prompt" (text) or "messages" (a list of messages).')

    while messages and messages[-1]["role"] == "assistant":
        messages.pop()  # The head must learn the target's answers, not the file's.
    if not any(message["role"] == "user" for message in messages):
        raise ConfigError(f'{origin}, has no message with the role "user".')
    tools = fields.get("tools")
    return Prompt(messages, tools if isinstance(tools, list) else None, origin)


def _message(given: dict[str, Any]) -> dict[str, Any]:
    if "role" not in given:  # ShareGPT's spelling.
        given = {"role": given.get("from"), "content": given.get("value")}
    role = str(given["role"]).strip().lower()
    return given | {"role": _ROLES.get(role, role)}
