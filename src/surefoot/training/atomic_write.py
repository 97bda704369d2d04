"""Writes that a kill or a power cut cannot leave half done."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from surefoot.core.errors import SurefootError


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """A temporary file that is renamed to `path` if the block succeeds."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise SurefootError(
            f"Cannot write {path}: {error.strerror}. The same command resumes."
        ) from None
    finally:
        partial.unlink(missing_ok=True)
