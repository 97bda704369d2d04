"""A run's output folder: the head, the record of the run, and what a resumption needs."""

import fcntl
import os
import pickle
import shutil
from pathlib import Path
from typing import Any

import msgspec
import torch
from msgspec import Struct

from surefoot.core.errors import ConfigError
from surefoot.training.files import replacing

_RECORD = "training.json"


class Point(Struct):
    """The head's acceptance on the held-out answers, at one time."""

    seconds: float  # Since the run began.
    training_seconds: float
    steps: int
    first_token: float
    tokens_per_step: float


class Record(Struct):
    model: str
    model_identity: str
    prompts_digest: str
    seconds: float = 0.0  # All that the run has had, over all its starts.
    training_seconds: float = 0.0
    answers: int = 0
    tokens: int = 0  # Of the answers and their prompts.
    round_start: int | None = 0  # The round's first sample while it generates; None as it trains.
    curve: list[Point] = []
    finished: bool = False


class Folder:
    """Holds `path` against other runs. `record` is that of an earlier start, or else `fresh`."""

    def __init__(self, path: Path, fresh: Record) -> None:
        self.path = path
        self.work = path / "unfinished"
        self._checkpoint = self.work / "checkpoint.pt"
        try:
            path.mkdir(parents=True, exist_ok=True)
            self._lock = os.open(path, os.O_RDONLY)
        except OSError as error:
            raise ConfigError(f"Cannot use {path} as a folder: {error.strerror}.") from None
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self.record = self._earlier(fresh) or fresh
            self.save_record()
        except BaseException as error:
            self.close()
            if isinstance(error, BlockingIOError):
                raise ConfigError(f"Another run is writing {path}.") from None
            raise

    def save_record(self) -> None:
        with replacing(self.path / _RECORD) as file:
            file.write(msgspec.json.format(msgspec.json.encode(self.record)) + b"\n")

    def save_checkpoint(self, state: dict[str, Any]) -> None:
        with replacing(self._checkpoint) as file:
            torch.save(state, file)
        self.save_record()

    def checkpoint(self) -> dict[str, Any] | None:
        try:
            return dict(torch.load(self._checkpoint, map_location="cpu", weights_only=True))
        except FileNotFoundError:
            return None
        except (OSError, RuntimeError, EOFError, pickle.UnpicklingError):
            raise ConfigError(
                f"{self._checkpoint} is damaged. Delete it to train anew on the answers so far."
            ) from None

    def finish(self) -> None:
        self.record.finished = True
        self.save_record()
        shutil.rmtree(self.work, ignore_errors=True)

    def close(self) -> None:
        os.close(self._lock)

    def _earlier(self, fresh: Record) -> Record | None:
        path = self.path / _RECORD
        if not path.exists():
            if any(not entry.name.startswith(".") for entry in self.path.iterdir()):
                raise ConfigError(f"{self.path} holds other files. Give --out a new folder.")
            return None
        try:
            record = msgspec.json.decode(path.read_bytes(), type=Record)
        except (OSError, ValueError, msgspec.DecodeError):
            raise ConfigError(f"{path} is no record of a run. Give --out a new folder.") from None
        if record.model_identity != fresh.model_identity:
            other = f"another model ({record.model})"
        elif record.prompts_digest != fresh.prompts_digest:
            other = "other prompts"
        else:
            return record
        raise ConfigError(f"{self.path} holds a run with {other}. Give --out a new folder.")
