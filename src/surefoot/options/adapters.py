"""Reads `--lora-modules`, in the forms of vLLM and of SGLang."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from surefoot.core.errors import ConfigError
from surefoot.options.values import as_object

_KEYS = (("name", "path"), ("lora_name", "lora_path"))


def adapter_paths(entries: Iterable[str | Mapping[str, Any]], written: str) -> dict[str, str]:
    """By name. `written` is the option as the user knows it."""
    paths: dict[str, str] = {}
    for entry in entries:
        for name, path in _pairs(entry, written):
            if not (name and path):
                raise ConfigError(f"{written} needs a name and a path, but got {entry!r}.")
            if paths.setdefault(str(name), str(path)) != str(path):
                raise ConfigError(f"{written} gives the name {name} to two adapters.")
    return paths


def _pairs(entry: str | Mapping[str, Any], written: str) -> Iterator[tuple[Any, Any]]:
    if isinstance(entry, str) and not entry.lstrip().startswith("{"):
        name, named, path = entry.partition("=")
        yield name, path if named else name
        return
    fields = as_object(written, entry)
    if keys := next((keys for keys in _KEYS if fields.keys() & keys), None):
        yield fields.get(keys[0]), fields.get(keys[1])
    else:
        yield from fields.items()
