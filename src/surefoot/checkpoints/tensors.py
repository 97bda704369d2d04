"""The tensors in a checkpoint's files, read one at a time and checked as they are read."""

import json
import math
import pickle
import zipfile
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from tqdm import tqdm

from surefoot.backends.weights import Quantized
from surefoot.checkpoints.files import check_file_type, is_gguf, printable
from surefoot.checkpoints.region import Part, Region, pick
from surefoot.core.errors import CheckpointError
from surefoot.system.memory import trim_heap

if TYPE_CHECKING:
    from surefoot.checkpoints.gguf.file import GgufFile

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)

# The types of which a part can be read alone, as a safetensors header spells them.
_TYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I32": torch.int32,
    "I8": torch.int8,
    "U8": torch.uint8,
}

# Freed memory is returned to the system each time that this many bytes have been read.
_RELEASE_INTERVAL = 128 << 20


class _SafetensorsFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            # The pages of a mapping would count as resident until the whole file is closed.
            self._file = safe_open(path, "pt", backend="pread")
        except (SafetensorError, OSError) as error:
            raise CheckpointError(f"{path} {_damage(path, error)}. Download it again.") from error
        self.names: list[str] = self._file.keys()

    def shape(self, name: str) -> list[int]:
        return list(self._file.get_slice(name).get_shape())

    def dtype(self, name: str) -> torch.dtype | None:
        return _TYPES.get(self._file.get_slice(name).get_dtype())

    def read(self, name: str, part: Part) -> Tensor:
        try:
            return self._read_part(name, part) if part else self._file.get_tensor(name)
        except (SafetensorError, OSError, ValueError) as error:
            raise CheckpointError(f"Cannot read {name} from {self.path}: {error}.") from error

    def _read_part(self, name: str, part: Part) -> Tensor:
        """Not safetensors' slices, which read the whole tensor or map the whole file."""
        data_start, entries = self._header
        entry = entries[name]
        if entry["dtype"] not in _TYPES:
            raise ValueError(f"its type {entry['dtype']} is not one of {', '.join(_TYPES)}")
        dtype, shape = _TYPES[entry["dtype"]], tuple(entry["shape"])
        start = data_start + entry["data_offsets"][0]
        if self.path.stat().st_size < start + math.prod(shape) * dtype.itemsize:
            raise ValueError("the file has been truncated")
        # Only the pages that hold the part are touched, and the mapping goes once it is copied.
        stored = np.memmap(self.path, f"i{dtype.itemsize}", "r", start, shape)
        picked = pick(stored, [p.numpy() if isinstance(p, Tensor) else p for p in part])
        return torch.from_numpy(np.array(picked, order="C")).view(dtype)

    @cached_property
    def _header(self) -> tuple[int, dict[str, Any]]:
        with self.path.open("rb") as file:
            size = int.from_bytes(file.read(8), "little")
            return 8 + size, json.loads(file.read(size))


class _PickledFile:
    """A state dict from `torch.save`. None of the code that a pickle may name is run."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._mapped = zipfile.is_zipfile(path)  # Before torch 1.6, files could not be mapped.
        self._tensors = self._load()
        self._bytes_touched = 0
        self.names = list(self._tensors)

    def shape(self, name: str) -> list[int]:
        return list(self._tensors[name].shape)

    def dtype(self, name: str) -> torch.dtype | None:
        return self._tensors[name].dtype

    def read(self, name: str, part: Part) -> Tensor:
        tensor: Tensor = pick(self._tensors[name].detach(), part).contiguous()
        self._bytes_touched += tensor.nbytes
        if self._mapped and self._bytes_touched > _RELEASE_INTERVAL:
            # A fresh mapping lets go of the pages that were read through the old one.
            self._tensors, self._bytes_touched = self._load(), 0
        return tensor

    def _load(self) -> dict[str, Tensor]:
        try:
            state = torch.load(self.path, "cpu", weights_only=True, mmap=self._mapped)
        except pickle.UnpicklingError as error:
            raise CheckpointError(
                f"{self.path} is damaged, or holds Python objects besides tensors, which are not "
                "safe to load. Use a safetensors version of the model."
            ) from error
        except Exception as error:  # Damage surfaces as almost any type.
            if "unable to mmap" in str(error):
                raise CheckpointError(
                    f"{self.path} cannot be mapped into memory. Use a safetensors version of the "
                    "model, or smaller shards."
                ) from error
            raise CheckpointError(
                f"{self.path} is truncated or damaged. Download it again."
            ) from error
        if not isinstance(state, dict) or not any(map(torch.is_tensor, state.values())):
            raise CheckpointError(f"{self.path} does not hold a state dict of tensors.")
        return {str(name): value for name, value in state.items() if torch.is_tensor(value)}


class Tensors:
    def __init__(self, paths: Sequence[Path]) -> None:
        self._files: dict[str, _SafetensorsFile | _PickledFile | GgufFile] = {}
        self._gguf = _open_gguf(paths[0]) if is_gguf(paths[0]) else None
        self.config = "its metadata" if self._gguf else "config.json"  # For messages.
        if self._gguf:
            self._files |= dict.fromkeys(self._gguf.names, self._gguf)
        for path in () if self._gguf else paths:
            check_file_type(path)
            file = _SafetensorsFile(path) if path.suffix == ".safetensors" else _PickledFile(path)
            self._files |= dict.fromkeys(file.names, file)
        self._whole = paths[0] if len(paths) == 1 else paths[0].parent
        self.unread = set(self._files)
        self._bytes_since_release = 0
        size = sum(path.stat().st_size for path in paths)
        self._bar = tqdm(
            desc="Loading weights", total=size, unit="B", unit_scale=True, leave=False, disable=None
        )

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def names(self) -> list[str]:
        return list(self._files)

    def shape(self, name: str) -> list[int]:
        if name not in self:
            raise CheckpointError(
                f"{self._whole} has no tensor {name}, which {self.config} calls for."
            )
        return self._files[name].shape(name)

    def block_type(self, name: str) -> str | None:
        """The name of a GGUF tensor's type."""
        return self._gguf.stored(name).type.name if self._gguf and name in self else None

    def holds(self, name: str, dtype: torch.dtype) -> bool:
        return name in self and self._files[name].dtype(name) == dtype

    def read(
        self,
        name: str,
        shape: Sequence[int] | None,
        dtypes: Sequence[torch.dtype] = FLOATS,
        part: Part = (),
    ) -> Tensor:
        """`shape` is that of the whole, even if only a `part` is read."""
        stored = self.shape(name)
        if shape is not None and stored != list(shape):
            raise self.error(name, f"has shape {stored}, but {self.config} implies {list(shape)}")
        axes = zip(part, stored, strict=False)
        whole = all(
            isinstance(selection, slice) and selection == slice(0, size) for selection, size in axes
        )
        tensor = self._files[name].read(name, () if whole else part)
        if tensor.dtype not in dtypes:
            raise self.error(
                name, f"is of type {tensor.dtype}, but config.json implies {dtypes[0]}"
            )
        self._count(name, tensor)
        return tensor

    def quantized(self, name: str, shape: tuple[int, int], region: Region) -> Quantized | None:
        """Only in GGUF is a quantized matrix one tensor. None if it is to be read as floats."""
        if self._gguf and name in self and (weight := self._gguf.quantized(name, shape, region)):
            self._count(name, weight.values)
            return weight
        return None

    def _count(self, name: str, read: Tensor) -> None:
        if name in self.unread:  # Counted whole, so that a rank's bar also reaches its end.
            self.unread.remove(name)
            size = math.prod(self.shape(name)) * read.element_size()
            self._bar.update(self._gguf.nbytes(name) if self._gguf else size)
        self._bytes_since_release += read.nbytes
        if self._bytes_since_release > _RELEASE_INTERVAL:
            self._bytes_since_release = 0
            trim_heap()

    def error(self, name: str, problem: str) -> CheckpointError:
        stored = self._gguf.stored(name).name if self._gguf else name
        return CheckpointError(
            f"{self._files[name].path}: the tensor {printable(stored)} {problem}."
        )

    def close(self) -> None:
        self._bar.close()
        self._files.clear()
        trim_heap()


def _open_gguf(path: Path) -> "GgufFile":
    from surefoot.checkpoints.gguf.file import GgufFile  # It builds on the formats, and they on us.

    return GgufFile(path)


def _damage(path: Path, error: Exception) -> str:
    """The library has one message for many faults, so see whether the file was cut short."""
    size = path.stat().st_size
    with path.open("rb") as file:
        needed = 8 + int.from_bytes(file.read(8), "little")
        if file.peek(1)[:1] not in (b"{", b""):
            return "is not a safetensors file"
        if needed > size:
            return f"is truncated: its {size:,} bytes end within the header"
        try:
            header = json.loads(file.read(needed - 8))
            header.pop("__metadata__", None)
            needed += max(entry["data_offsets"][1] for entry in header.values())
        except (ValueError, LookupError, TypeError, RecursionError):
            return f"has a damaged header ({printable(error)})"
    if size < needed:
        return f"is truncated: it has {size:,} of {needed:,} bytes"
    return f"is damaged ({printable(error)})"
