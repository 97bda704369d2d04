"""Unpacks the tensors of a LoRA adapter, and scales them as PEFT does."""

import io
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeVar

import safetensors.torch
import torch
from torch import Tensor

from surefoot.backends.weights import LowRank
from surefoot.checkpoints.files import printable
from surefoot.checkpoints.peft_files import MERGE
from surefoot.core.adapters import AdapterFiles
from surefoot.core.errors import CheckpointError

_FACTOR = re.compile(r"(.+)\.lora_([AB])(?:\.default)?\.weight")
_NESTING = ".base_layer"  # One for each wrapper of a parameter that was adapted after this one.

T = TypeVar("T")


class AdapterTensors:
    """A module goes by its name in transformers' model, with any `.base_layer` that follows it."""

    def __init__(self, files: AdapterFiles, precision: torch.dtype) -> None:
        self._path, self._settings, self._precision = files.path, files.settings, precision
        self._ranks = _compiled(files.settings.rank_pattern)
        self._alphas = _compiled(files.settings.alpha_pattern)
        self._tensors = _unpack(files)
        self._names: dict[str, dict[str, str]] = {}  # Of each module's A and B.
        # PEFT saves the output layer's own weight and bias too, if that layer is adapted.
        self.copies: dict[str, tuple[str, torch.Size]] = {}
        for name, tensor in self._tensors.items():
            own = name.removeprefix("base_model.model.")
            if found := _FACTOR.fullmatch(own):
                self._names.setdefault(found[1], {})[found[2]] = name
            elif own.endswith(f"{_NESTING}.weight"):
                self.copies[own.removesuffix(f"{_NESTING}.weight")] = name, tensor.shape
            elif not (own.endswith(f"{_NESTING}.bias") and f"{name[:-4]}weight" in self._tensors):
                raise self.error(name, f"is not the lora_A or lora_B of a linear layer. {MERGE}")
        for names in self._names.values():
            if len(names) == 1:
                ((factor, name),) = names.items()
                raise self.error(name, f"comes without its lora_{'B' if factor == 'A' else 'A'}")
        if not self._names:
            raise CheckpointError(f"{self._path} holds no lora_A or lora_B.")

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def name(self, module: str) -> str:
        return self._names[module]["A"]

    def is_zero(self, module: str) -> bool:
        return not self._tensors[self._names[module]["B"]].any()

    def parameter(self, module: str, candidates: Sequence[str]) -> str:
        """Which of a module's stacked parameters is meant. They are given in their own order."""
        path = module.replace(_NESTING, "")
        targets = tuple(f".{each}" for each in self._settings.target_parameters or ())
        adapted = [each for each in candidates if f".{path}.{each}".endswith(targets)]
        if (depth := module.count(_NESTING)) >= len(adapted):
            raise self.error(self.name(module), "belongs to none of the target_parameters")
        return adapted[~depth]

    def terms(
        self, module: str, outputs: int, inputs: int, count: int = 1, parameter: str = "weight"
    ) -> list[LowRank]:
        """One for each of `count` stacked matrices. The scale is in `b`."""
        settings, path = self._settings, module.replace(_NESTING, "")
        paths = path, f"{path}.{parameter}"
        rank = _matching(self._ranks, paths, settings.r)
        alpha = _matching(self._alphas, paths, settings.lora_alpha)
        a = self._factor(module, "A", [count * rank, inputs])
        scale = alpha / (math.sqrt(rank) if settings.use_rslora else rank)
        b = self._factor(module, "B", [outputs, rank * count], scale)
        return list(map(LowRank, a.view(count, rank, inputs), b.view(outputs, rank, -1).unbind(2)))

    def error(self, name: str, problem: str) -> CheckpointError:
        return CheckpointError(f"{self._path}: the tensor {printable(name)} {problem}.")

    def _factor(self, module: str, factor: str, shape: list[int], scale: float = 1.0) -> Tensor:
        tensor = self._tensors[name := self._names[module][factor]]
        if list(tensor.shape) != shape or not tensor.numel():
            implied = f"the model and adapter_config.json imply {shape}"
            raise self.error(name, f"has shape {list(tensor.shape)}, but {implied}")
        if not tensor.is_floating_point():
            raise self.error(name, f"is of type {tensor.dtype}, and not of floats")
        rounded = (tensor.detach().float() * scale).to(self._precision).contiguous()
        if not rounded.isfinite().all():
            raise self.error(name, f"has values that are not finite in {self._precision}")
        return rounded


def _unpack(files: AdapterFiles) -> dict[str, Tensor]:
    try:
        if files.path.endswith(".safetensors"):
            return dict(sorted(safetensors.torch.load(files.weights).items()))
        # None of the code that a pickle may name is run.
        state = torch.load(io.BytesIO(files.weights), "cpu", weights_only=True)
        return {str(name): value for name, value in state.items() if torch.is_tensor(value)}
    except MemoryError:
        raise
    except Exception as error:  # Damage surfaces as almost any type.
        raise CheckpointError(
            f"{files.path} is truncated or damaged, or holds more than tensors."
        ) from error


def _compiled(patterns: Mapping[str, T] | None) -> dict[re.Pattern[str], T]:
    """Each matches the end of a path. There may be more of them than `re` caches."""
    return {re.compile(rf"(.*\.)?({key})$"): value for key, value in (patterns or {}).items()}


def _matching(patterns: Mapping[re.Pattern[str], T], paths: Sequence[str], default: T) -> T:
    return next((value for each, value in patterns.items() if any(map(each.match, paths))), default)
