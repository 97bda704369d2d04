"""Text files as people save them: any byte-order mark, any line ending."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from surefoot.core.errors import ConfigError

_UNDECODED = re.compile("[\udc80-\udcff]")
_BLANKS = re.compile(r"[\s\ufeff\x1a]*")  # `cat` leaves marks between files; DOS ends one in ^Z.
_INDENTED_ARRAY = re.compile(r"\s*\[ *\n")


def read_text(path: Path, *, strict: bool = True) -> str:
    """The text of a UTF-8, UTF-16 or UTF-32 file, with "\\n" ending its lines.

    Unless `strict`, bytes that are not UTF-8 stay in it as surrogates, so that the caller can
    refuse only the lines that hold them.
    """
    try:
        data = path.read_bytes()
        text = data.decode(json.detect_encoding(data), "surrogateescape")
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeError:
        raise ConfigError(f"{path} is not a text file. Save it as UTF-8.") from None
    if "\0" in text:
        raise ConfigError(f"{path} is not a text file. Unpack it, or save it as UTF-8.")
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    if strict and (bad := _UNDECODED.search(text)):
        line = text.count("\n", 0, bad.start()) + 1
        raise ConfigError(f"{path}, line {line}, is not UTF-8. Save the file as UTF-8.")
    return text


def json_records(text: str) -> Iterator[tuple[int, Any]]:
    """Each JSON Lines record with its line number. A bad line gives a ValueError in its place.

    Records may also be indented over several lines, as `jq` writes them, or form one array.
    """
    try:
        values = list(_whole_values(text))
    except (ValueError, RecursionError) as error:
        if isinstance(error, json.JSONDecodeError) and _INDENTED_ARRAY.match(text):
            return iter([(error.lineno, _not_json(error))])  # No line of it is a record.
        values = list(_single_lines(text))
    if len(values) == 1 and isinstance(values[0][1], list):
        return enumerate(values[0][1], 1)
    return iter(values)


def _not_json(error: json.JSONDecodeError) -> ValueError:
    return ValueError(f"not valid JSON ({error.msg}: column {error.colno})")


def _skip_blanks(text: str, position: int) -> int:
    blanks = _BLANKS.match(text, position)
    assert blanks
    return blanks.end()


def _whole_values(text: str) -> Iterator[tuple[int, Any]]:
    if _UNDECODED.search(text):
        raise ValueError("not UTF-8")
    decoder = json.JSONDecoder()
    line, start, end = 1, 0, 0
    while (following := _skip_blanks(text, end)) < len(text):
        line += text.count("\n", start, following)
        start = following
        value, end = decoder.raw_decode(text, start)
        yield line, value


def _single_lines(text: str) -> Iterator[tuple[int, Any]]:
    # Not splitlines(): JSON strings may hold U+2028 and its like unescaped.
    for number, line in enumerate(text.split("\n"), 1):
        try:
            yield from ((number, value) for _, value in list(_whole_values(line)))
        except json.JSONDecodeError as error:
            yield number, _not_json(error)
        except RecursionError:
            yield number, ValueError("nested too deeply")
        except ValueError as error:
            yield number, error
