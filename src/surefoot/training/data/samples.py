"""Stores each answer of the target, with its hidden states, in a file. The total size is capped."""

from pathlib import Path
from typing import NamedTuple

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from surefoot.core.errors import SurefootError
from surefoot.training.atomic_write import atomic_write


class Sample(NamedTuple):
    tokens: Tensor  # int64 [length]: a prompt, and then the target's answer.
    prompt_length: int
    # bfloat16 [length, 4, hidden]: the three tapped states, and the one after the final norm.
    states: Tensor


class SampleStore:
    """Numbered samples. Past `capacity` bytes, those with the lowest numbers are dropped."""

    def __init__(self, folder: Path, capacity: float = float("inf")) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        for partial in folder.glob(".*.partial"):
            partial.unlink()
        self._folder = folder
        self.capacity = capacity
        own = (path for path in folder.glob("*.safetensors") if path.stem.isdecimal())
        self.sizes = {int(path.stem): path.stat().st_size for path in own}

    def __len__(self) -> int:
        return len(self.sizes)

    def __getitem__(self, number: int) -> Sample:
        path = self._path(number)
        try:
            stored = safetensors.torch.load_file(path)
        except (OSError, SafetensorError):
            raise SurefootError(
                f"{path} is damaged. Delete it, and run the same command."
            ) from None
        return Sample(stored["tokens"], int(stored["prompt_length"]), stored["states"])

    def numbers(self) -> list[int]:
        return sorted(self.sizes)

    def add(self, number: int, sample: Sample) -> None:
        fields = sample._asdict() | {"prompt_length": torch.tensor(sample.prompt_length)}
        data = safetensors.torch.save(fields)
        while self.sizes and sum(self.sizes.values()) + len(data) > self.capacity:
            oldest = min(self.sizes)
            self._path(oldest).unlink()
            del self.sizes[oldest]
        with atomic_write(self._path(number)) as file:
            file.write(data)
        self.sizes[number] = len(data)

    def _path(self, number: int) -> Path:
        return self._folder / f"{number:08}.safetensors"
