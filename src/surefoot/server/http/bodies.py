"""Parses a request's JSON into a typed body, within limits that keep the parsing cheap."""

import asyncio
import json
import logging
import re
from collections.abc import Mapping
from typing import Any, ClassVar, TypeVar, cast

import msgspec
import numpy as np

from surefoot.core.errors import InvalidRequest

logger = logging.getLogger(__name__)

MAX_JSON_DEPTH = 128
MAX_JSON_VALUES = 2**21  # Room for the token ids of any context.
MAX_JSON_NODES = 2**18  # These cost ten times as much. Room for a bias on each token.

_SMALL_BODY = 2**16  # Parsing one costs less than handing it to a thread.
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},:'))
_LONE_SURROGATE = re.compile(rb"\\ud[89ab][0-9a-f]{2}(?!\\ud[c-f])", re.IGNORECASE)
_MEDIA = re.compile("image|audio|video|file|document")
_MAX_REPORTS = 100
_reported: set[str] = set()


class Body(msgspec.Struct, kw_only=True):
    # Fields of the protocol that this server lacks, each with the reason. Setting one to anything
    # but null, false or empty is refused, since the reply would not be what was asked for.
    refused: ClassVar[Mapping[str, str]] = {}

    @classmethod
    def variant(cls, data: dict[str, Any]) -> type["Body"]:
        """The type to parse `data` as, for a route that takes several."""
        return cls

    def adapter_name(self) -> str | None:
        """The LoRA adapter that it chooses by another field than `model`."""
        return None

    def spelling(self) -> Mapping[str, str]:
        """This body's names for the engine's parameters, so that an error names the right field."""
        return {}


B = TypeVar("B", bound=Body)
S = TypeVar("S", bound=msgspec.Struct)


async def parse_body(raw: bytearray, kind: type[B]) -> B:
    if len(raw) <= _SMALL_BODY:
        return _parse(raw, kind)
    return await asyncio.to_thread(_parse, raw, kind)


def parse_json(raw: bytes | bytearray) -> Any:
    try:
        if (encoding := json.detect_encoding(raw)) != "utf-8":  # As Windows saves a file.
            raw = raw.decode(encoding).encode()
        _check_structure(raw)
        return msgspec.json.decode(raw)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        # msgspec reports some of these as truncated input.
        lone = _LONE_SURROGATE.search(raw.replace(b"\\\\", b""))
        cause = f"{lone[0].decode()} is half of a surrogate pair" if lone else error
        raise InvalidRequest(f"The request's body is not valid JSON: {cause}.") from None


def _check_structure(raw: bytes | bytearray) -> None:
    """Measure JSON without parsing it: a parser holds the interpreter until it is done."""
    if len(raw) <= _SMALL_BODY and raw.count(b"[") + raw.count(b"{") <= MAX_JSON_DEPTH:
        return
    unescaped = raw.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(None, _NOT_STRUCTURE), np.uint8)
    quotes = marks == ord('"')
    marks = marks[~(np.logical_xor.accumulate(quotes) | quotes)]  # Those outside strings.
    opens = (marks == ord("[")) | (marks == ord("{"))
    commas, colons = marks == ord(","), marks == ord(":")
    if np.count_nonzero(opens | commas) > MAX_JSON_VALUES:
        raise _over(f"{MAX_JSON_VALUES} values")
    if np.count_nonzero(opens | colons) > MAX_JSON_NODES:
        raise _over(f"{MAX_JSON_NODES} arrays, objects and keys")
    brackets = opens[~(commas | colons)][: 2 * MAX_JSON_NODES]
    if np.where(brackets, 1, -1).cumsum().max(initial=0) > MAX_JSON_DEPTH:
        raise _over(f"{MAX_JSON_DEPTH} levels of nesting")


def _over(limit: str) -> InvalidRequest:
    return InvalidRequest(f"The request's body is over the limit of {limit}.")


def _parse(raw: bytearray, kind: type[B]) -> B:
    data = parse_json(raw)
    if not isinstance(data, dict):
        raise InvalidRequest("The request's body must be a JSON object.")
    kind = cast(type[B], kind.variant(data))
    for name in data.keys() - kind.__struct_fields__:
        if name in kind.refused and data[name]:
            raise InvalidRequest(f"`{name}` is not supported: {kind.refused[name]}.", name)
    # Clients send null for what they leave unset. Only for `max_tokens` does it mean more.
    given = {
        name: value
        for name, value in data.items()
        if (value is not None or name == "max_tokens") and name not in kind.refused
    }
    return convert(given, kind)


def convert(data: Any, kind: type[S], place: str = "") -> S:
    """`data` as a `kind`, or an error that names the field. `place` is where a body holds it."""
    try:
        parsed = msgspec.convert(data, kind)
    except msgspec.ValidationError as error:
        problem, _, where = str(error).partition(" - at ")
        path = place + where.rpartition("`$")[2].rstrip("`")
        if named := re.fullmatch(
            r"Object (?:missing required|contains unknown) field `(.*)`", problem
        ):
            path += "." + named[1][:100]
        param = path.lstrip(".")
        if param.endswith(".type") and _MEDIA.search(problem):
            problem += "; this server takes only text, and images as `image_url`"
        raise InvalidRequest(f"`{param}` is invalid: {problem}.", param) from None
    _report_unused(data, parsed, re.sub(r"\[\d+\]", "", f"{place}.") if place else "")
    return parsed


def _report_unused(data: Any, parsed: Any, path: str) -> None:
    """Other fields are let through, as other servers do, but the log names each one once."""
    if isinstance(parsed, list | tuple) and parsed and isinstance(parsed[0], msgspec.Struct):
        for item in zip(data, parsed, strict=True):
            _report_unused(*item, path)
    elif isinstance(parsed, msgspec.Struct):
        for name, value in data.items():
            if name in parsed.__struct_fields__:
                _report_unused(value, getattr(parsed, name), f"{path}{name}.")
            elif value is not None and name != parsed.__struct_config__.tag_field:
                report_once(f"the field {path + name[:60]!a}")


def report_once(what: str) -> None:
    if what not in _reported and len(_reported) < _MAX_REPORTS:
        _reported.add(what)
        logger.warning("Requests carry %s, which has no effect here.", what)
