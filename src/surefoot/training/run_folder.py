"""A run's output folder: the head, the record of the run, and what a resumption needs."""

import fcntl
import io
import math
import os
import pickle
import shutil
from pathlib import Path

import msgspec
import torch
from msgspec import Struct

from surefoot.core.errors import ConfigError
from surefoot.training.atomic_write import atomic_write
from surefoot.training.data.samples import SampleStore
from surefoot.training.eagle3.trainer import Trainer

_RECORD = "training.json"
# The version of training.json and of the folder `unfinished`. Later releases must still resume it.
_FORMAT = 1


class Evaluation(Struct):
    """The head's acceptance on the held-out answers, at one time."""

    seconds: float  # Since the run began.
    training_seconds: float
    steps: int
    first_token: float
    tokens_per_step: float


class RunRecord(Struct):
    model: str
    model_identity: str
    prompts_digest: str
    seconds: float = 0.0  # Elapsed time, summed over resumptions.
    training_seconds: float = 0.0
    answers: int = 0
    tokens: int = 0  # Of the answers and their prompts.
    round_start: int | None = 0  # While generating, the number of the round's first sample.
    curve: list[Evaluation] = []
    finished: bool = False
    format: int = _FORMAT

    def forget_training(self) -> None:
        """Without a checkpoint, training starts again, so its earlier time must not count."""
        self.seconds -= self.training_seconds
        self.training_seconds, self.curve = 0.0, []


class RunFolder:
    """Locks `path` against other runs. `record` is the one stored there, or else `fresh`."""

    def __init__(self, path: Path, fresh: RunRecord, disk: float = math.inf) -> None:
        self.path = path
        self._work = path / "unfinished"
        self._checkpoint = self._work / "checkpoint.pt"
        try:
            path.mkdir(parents=True, exist_ok=True)
            self._lock = os.open(path, os.O_RDONLY)
        except OSError as error:
            raise ConfigError(f"Cannot use {path} as a folder: {error.strerror}.") from None
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self.record = self._earlier(fresh) or fresh
            if not (self.record.finished or self._checkpoint.exists()):
                self.record.forget_training()
            self.save_record(self.record.seconds)
            self.samples = SampleStore(self._work / "samples", disk)
            self.held_out = SampleStore(self._work / "held-out")
        except BaseException as error:
            self.close()
            if isinstance(error, BlockingIOError):
                raise ConfigError(f"Another run is writing {path}.") from None
            raise

    def save_record(self, seconds: float) -> None:
        self.record.seconds = seconds
        with atomic_write(self.path / _RECORD) as file:
            file.write(msgspec.json.format(msgspec.json.encode(self.record)) + b"\n")

    def save_checkpoint(self, trainer: Trainer, seconds: float) -> None:
        data = io.BytesIO()  # torch would hide the cause if a write to the file failed.
        torch.save(trainer.state(), data)
        with atomic_write(self._checkpoint) as file:
            file.write(data.getbuffer())
        self.save_record(seconds)

    def restore(self, trainer: Trainer) -> bool:
        """Returns whether there was a checkpoint."""
        if not self._checkpoint.exists():
            return False
        try:
            # Mapped, so that a lack of memory cannot pass for damage.
            state = torch.load(self._checkpoint, map_location="cpu", weights_only=True, mmap=True)
        except PermissionError as error:
            raise ConfigError(f"Cannot read {self._checkpoint}: {error.strerror}.") from None
        except (OSError, RuntimeError, EOFError, pickle.UnpicklingError) as error:
            raise ConfigError(
                f"{self._checkpoint} cannot be loaded: {str(error).partition('. ')[0]}. Without "
                "it, the same command trains a new head on the answers so far, so copy the "
                "present head first."
            ) from None
        trainer.restore(state)
        return True

    def finish(self) -> None:
        self.record.finished = True
        self.save_record(self.record.seconds)
        shutil.rmtree(self._work, ignore_errors=True)

    def close(self) -> None:
        os.close(self._lock)

    def _earlier(self, fresh: RunRecord) -> RunRecord | None:
        path = self.path / _RECORD
        if not path.exists():
            if any(not entry.name.startswith(".") for entry in self.path.iterdir()):
                raise ConfigError(f"{self.path} holds other files. Give --out a new folder.")
            return None
        record = _read_record(path)
        if record.model_identity != fresh.model_identity:
            other = f"another model ({record.model})"
        elif record.prompts_digest != fresh.prompts_digest:
            other = "other prompts"
        else:
            return record
        raise ConfigError(f"{self.path} holds a run with {other}. Give --out a new folder.")


def _read_record(path: Path) -> RunRecord:
    try:
        fields = msgspec.json.decode(path.read_bytes(), type=dict)
        found = fields["format"]  # First, since another format may have other fields.
        if found == _FORMAT:
            return msgspec.convert(fields, RunRecord)
    except (OSError, ValueError, KeyError, msgspec.DecodeError):
        raise ConfigError(f"{path} is no record of a run. Give --out a new folder.") from None
    raise ConfigError(
        f"{path} is in format {found!r}, but this release reads only {_FORMAT}. Upgrade Surefoot, "
        "or give --out a new folder."
    )
