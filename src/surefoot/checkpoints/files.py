"""Access to a model's files, whether they are in a folder or on the hub."""

import json
from pathlib import Path
from typing import Any, Protocol

from surefoot.core.errors import CheckpointError

_LFS_POINTER = b"version https://git-lfs"


class Files(Protocol):
    name: str  # For messages.
    folder: Path
    revision: str | None
    unconfirmed: frozenset[str]  # Optional files that may exist, since the hub could not be asked.

    def first(self, *names: str) -> Path | None:
        """The first of these alternatives that exists. A cached file precedes a download."""

    def optional(self, name: str) -> Path | None:
        """A file that a model can do without."""


class Folder:
    unconfirmed: frozenset[str] = frozenset()

    def __init__(self, folder: Path) -> None:
        self.name = str(folder)
        self.folder = folder
        self.revision: str | None = None

    def first(self, *names: str) -> Path | None:
        return next(filter(None, map(self.optional, names)), None)

    def optional(self, name: str) -> Path | None:
        path = self.folder / name
        try:
            if path.is_symlink() and not path.exists():
                raise CheckpointError(f"{path} links to {path.readlink()}, which does not exist.")
            return path if path.is_file() else None
        except OSError as error:
            raise unreadable(path, error) from error


def printable(value: object) -> str:
    """Text from a model's files, with line breaks and other control characters escaped."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(value))


def unreadable(path: Path, error: OSError) -> CheckpointError:
    return CheckpointError(f"Cannot read {path}: {error.strerror or error}.")


def is_gguf(path: Path) -> bool:
    """By its contents, since Ollama's files have no extension."""
    return _start(path).startswith(b"GGUF")


def _start(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(64)
    except OSError as error:
        raise unreadable(path, error) from error


def check_file_type(path: Path) -> None:
    """Refuse what a failed download or a wrong copy leaves in place of a model's file."""
    start = _start(path)
    if not start:
        raise CheckpointError(f"{path} is empty. Download or copy it again.")
    if start.startswith(_LFS_POINTER):
        raise CheckpointError(
            f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its folder."
        )
    if start.lstrip().lower().startswith((b"<!doctype", b"<html")):
        raise CheckpointError(f"{path} is a web page, not the file itself. Download it again.")


def read_json(path: Path) -> dict[str, Any]:
    check_file_type(path)
    try:
        # Given bytes, it honours a BOM and UTF-16.
        value = json.loads(path.read_bytes(), object_hook=_special_float)
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} is not valid JSON: {error}.") from error
    if not isinstance(value, dict):
        raise CheckpointError(f"{path} must hold a JSON object, not a {type(value).__name__}.")
    return value


def _special_float(value: dict[str, Any]) -> Any:
    """JSON has no infinity, so transformers writes `{"__float__": "Infinity"}`."""
    name = value.get("__float__")
    return float(name) if name in ("Infinity", "-Infinity", "NaN") else value
