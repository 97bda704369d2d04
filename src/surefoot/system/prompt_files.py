"""Reads a file of prompts: plain text, a table, or JSON in the shapes of the usual datasets."""

import csv
import io
import logging
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from surefoot.core.errors import ConfigError
from surefoot.system.json_records import Record, json_records
from surefoot.system.textfiles import read_text

logger = logging.getLogger(__name__)

Message = dict[str, Any]

# The first of these fields that is not empty is the prompt.
_PROMPT_KEYS = (
    *("messages", "conversations", "conversation"),
    *("prompt", "instruction", "question", "turns", "text", "input"),
)
_SYSTEM_KEYS = ("system", "system_prompt", "instructions")
_CONTEXT_KEYS = ("input", "context")  # Their text follows that of the prompt.
# Fields that are known to be no part of a prompt, and so are passed over without a warning.
_OTHER_KEYS = {"id", "question_id", "model", "output", "answer", "response", "reference"}
_MAX_HEADER_LINE = 20  # A spreadsheet may have a title or notes above its header.
_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant"}


class Prompt(NamedTuple):
    messages: list[Message]  # They end where the model is to answer.
    tools: list[Any] | None = None
    origin: str = ""  # The file and line, for errors.
    later_turns: tuple[str, ...] = ()  # What the user says after each of the model's answers.
    category: str | None = None


def user(text: str) -> Message:
    return {"role": "user", "content": text}


def read_prompts(path: Path) -> list[Prompt]:
    """The file's prompts, in its order. There is at least one."""
    prompts, unused, empty = [], set(), 0
    for place, value, problem in _records(path):
        origin = f"{path}, {place}"
        if problem:
            raise ConfigError(f"{origin}, {problem}.")
        fields = dict(value) if isinstance(value, dict) else {"prompt": value}
        if isinstance(fields.get("body"), dict):  # A line of a batch file.
            fields = dict(fields["body"])
        if prompt := _take_prompt(fields, origin):
            prompts.append(prompt)
            unused |= {key for key, left in fields.items() if _may_hold_text(left)}
        else:
            empty += 1
    if not prompts:
        raise ConfigError(f"{path} holds no prompts.")
    if empty:
        logger.warning("Skipping %d empty prompts in %s.", empty, path)
    if unused := unused - _OTHER_KEYS:
        logger.warning("Leaving out the fields %s of %s.", sorted(unused)[:10], path)
    return prompts


def _records(path: Path) -> list[Record]:
    text, suffix = read_text(path), path.suffix.lower()
    if suffix in (".csv", ".tsv") and text.strip():
        return list(_table_rows(text, path))
    if suffix in (".json", ".jsonl", ".ndjson") or re.match(r'[\s\[]*\{\s*"', text):
        return json_records(text)
    lines = (line.strip().strip("\ufeff\x1a").strip() for line in text.split("\n"))
    return [Record(f"line {number}", line) for number, line in enumerate(lines, 1) if line]


def _table_rows(text: str, path: Path) -> Iterator[Record]:
    """A header names the columns, which are read like the fields of a JSON record."""
    lines = io.StringIO(text.rstrip("\x1a")).readlines()
    start, delimiter = _find_header(lines, path)
    if any(line.strip() for line in lines[:start]):
        logger.warning("Skipping what is above the header of %s, line %d.", path, start + 1)
    rows = csv.reader(lines[start:], delimiter=delimiter, strict=True)
    try:
        columns = [name.strip().lower() for name in next(rows)]
        for row in (row for row in rows if "".join(row).strip()):
            place, cells = f"line {start + rows.line_num}", [cell.strip() for cell in row]
            if any(cells[len(columns) :]):
                yield Record(place, problem="has more cells than the header. Quote its text")
            yield Record(place, dict.fromkeys(columns) | dict(zip(columns, cells, strict=False)))
    except csv.Error as error:
        yield Record(f"line {start + rows.line_num}", problem=f"is not a valid row ({error})")


def _find_header(lines: list[str], path: Path) -> tuple[int, str]:
    """The index and delimiter of the first line that names a column of prompts."""
    usual = "\t" if path.suffix.lower() == ".tsv" else ","
    for index, line in enumerate(lines[:_MAX_HEADER_LINE]):
        delimiter = max((usual, *",;\t"), key=line.count)
        if {name.strip(' \n"').lower() for name in line.split(delimiter)} & set(_PROMPT_KEYS):
            return index, delimiter
    raise ConfigError(
        f'{path} is a table, so it needs a header with a column "prompt". If it only has a '
        "prompt on each line, rename it to .txt."
    )


def _take_prompt(fields: dict[str, Any], origin: str) -> Prompt | None:
    """Removes the fields that it uses. None for an empty prompt, of which datasets have a few."""
    keys = [key for key in _PROMPT_KEYS if key in fields]
    key = next((key for key in keys if fields[key] and str(fields[key]).strip()), "")
    if keys and not key:
        return None
    given, later = fields.pop(key, None), []
    if isinstance(given, list) and all(isinstance(turn, str) for turn in given):
        given, *later = given

    if isinstance(given, str):
        extras = [str(fields.pop(name)) for name in _CONTEXT_KEYS if fields.get(name)]
        messages = [user("\n\n".join([given, *extras]))]
    elif isinstance(given, list) and all(isinstance(message, dict) for message in given):
        messages = [_message(message, origin) for message in given]
    else:
        raise ConfigError(f'{origin}, needs "prompt" (text) or "messages" (a list of messages).')

    while messages and messages[-1]["role"] == "assistant":
        messages.pop()  # The model gives the last answer itself.
    if not any(message["role"] == "user" for message in messages):
        raise ConfigError(f'{origin}, has no message with the role "user".')
    systems = [fields.pop(name) for name in _SYSTEM_KEYS if fields.get(name)]
    messages[:0] = [{"role": "system", "content": system} for system in systems]
    tools = fields.pop("tools") if isinstance(fields.get("tools"), list) else None
    category = fields.pop("category", None)
    return Prompt(messages, tools, origin, tuple(later), str(category) if category else None)


def _message(given: Message, origin: str) -> Message:
    if "from" in given and "role" not in given:  # ShareGPT's spelling.
        given = {"role": given["from"], "content": given.get("value")}
    if "role" not in given:
        raise ConfigError(f'{origin}, has a message without a "role".')
    role = str(given["role"]).strip().lower()
    return given | {"role": _ROLES.get(role, role)}


def _may_hold_text(value: Any) -> bool:
    return isinstance(value, str | list | dict) and bool(value)
