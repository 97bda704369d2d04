"""Splits JSON Lines into records, so that a bad record fails alone and is named by its line."""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

_UNDECODED = re.compile("[\udc80-\udcff]")  # What "surrogateescape" leaves of a bad byte.
# `cat` leaves byte-order marks between the files that it joins, and DOS ends a file with ^Z.
_NOT_BLANK = re.compile(r"[^\s\ufeff\x1a]")
_DECODER = json.JSONDecoder()


class Record(NamedTuple):
    place: str  # "line 3", or in an array, "item 3".
    value: Any = None
    problem: str | None = None  # Why it has no value, as in "is not valid JSON".


def json_records(text: str) -> list[Record]:
    """Records may also be indented over several lines, as `jq` writes them, or form one array."""
    records = _parse(text, first_line=1)
    if records and records[-1].problem:
        is_broken_array = len(records) == 1 and text.lstrip().startswith("[")
        return records if is_broken_array else list(_parse_one_by_one(text))
    if len(records) == 1 and isinstance(records[0].value, list):
        return [Record(f"item {n}", item) for n, item in enumerate(records[0].value, 1)]
    return records


def _parse(text: str, first_line: int) -> list[Record]:
    """The values in `text`, up to and including the first that is bad."""
    records: list[Record] = []
    line, start, end, problem = first_line, 0, 0, None
    while not problem and (found := _NOT_BLANK.search(text, end)):
        line += text.count("\n", start, found.start())
        start, value = found.start(), None
        try:
            value, end = _DECODER.raw_decode(text, start)
            if bad := _UNDECODED.search(text, start, end):
                line, problem = line + text.count("\n", start, bad.start()), "is not UTF-8"
        except json.JSONDecodeError as error:
            line = first_line + error.lineno - 1
            problem = f"is not valid JSON ({error.msg}: column {error.colno})"
        except RecursionError:
            problem = "is nested too deeply"
        except ValueError:
            problem = "has a number with too many digits"
        records.append(Record(f"line {line}", None if problem else value, problem))
    return records


def _parse_one_by_one(text: str) -> Iterator[Record]:
    """For a file with a bad record, where only the layout can tell where the next one starts."""
    lines = text.split("\n")  # Not splitlines(): JSON strings may hold U+2028 and its like.
    start = 0
    while start < len(lines):
        end, records = start + 1, _parse(lines[start], start + 1)
        if records and records[-1].problem:
            while end < len(lines) and _continues(lines[start], lines[end]):
                end += 1
            records = _parse("\n".join(lines[start:end]).rstrip(), start + 1)
        yield from records[-1:] if records and records[-1].problem else records
        start = end


def _continues(first: str, line: str) -> bool:
    """Whether `line` belongs to the record that opens with `first`."""
    content = line.lstrip()
    if content[:1] in ("", "}", "]"):
        return True
    return len(line) - len(content) > len(first) - len(first.lstrip())
