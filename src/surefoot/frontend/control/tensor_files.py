"""safetensors files as headers and bytes. The front imports no torch, and never reads a value."""

import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, NamedTuple

import msgspec

from surefoot.checkpoints.files import printable
from surefoot.core.errors import InvalidRequest

# By torch's name: the name in a header, and the size of an element.
_TYPES = {
    "float64": ("F64", 8),
    "float32": ("F32", 4),
    "bfloat16": ("BF16", 2),
    "float16": ("F16", 2),
    "float8_e4m3fn": ("F8_E4M3", 1),
    "float8_e8m0fnu": ("F8_E8M0", 1),
    "int64": ("I64", 8),
    "int32": ("I32", 4),
    "int8": ("I8", 1),
    "uint8": ("U8", 1),
    "bool": ("BOOL", 1),
}
_MAX_HEADER_BYTES = 100_000_000  # The format's own limit.
_COPY_BYTES = 16 << 20

_Count = Annotated[int, msgspec.Meta(ge=0)]


class Spec(NamedTuple):
    dtype: str  # As a header spells it.
    shape: list[int]
    size: int  # In bytes.


class _Entry(msgspec.Struct):
    dtype: str
    shape: list[_Count]
    data_offsets: tuple[_Count, _Count]


def spec_of(name: str, dtype: object, shape: list[int]) -> Spec:
    """`dtype` is torch's, or its name."""
    if not (known := _TYPES.get(str(dtype).removeprefix("torch."))):
        raise InvalidRequest(
            f"The tensor {printable(name)} is of type {printable(dtype)}, which is not one of "
            f"{', '.join(_TYPES)}."
        )
    if min(shape, default=0) < 0:
        raise InvalidRequest(f"The tensor {printable(name)} has the shape {shape}.")
    return Spec(known[0], shape, math.prod(shape) * known[1])


def header(specs: Mapping[str, Spec]) -> bytes:
    """What precedes the tensors' bytes, which follow in the same order and without gaps."""
    entries, end = {}, 0
    for name, spec in specs.items():
        entries[name] = _Entry(spec.dtype, spec.shape, (end, end := end + spec.size))
    text = msgspec.json.encode(entries)
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


class TensorFile:
    def __init__(self, path: Path) -> None:
        """Raises `ValueError` if it is not a whole safetensors file."""
        self.path = path
        with path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            data_bytes = os.fstat(file.fileno()).st_size - 8 - length
            if length > _MAX_HEADER_BYTES or data_bytes < 0:
                raise ValueError("it has no header")
            listed = msgspec.json.decode(file.read(length), type=dict[str, object])
        listed.pop("__metadata__", None)
        self.specs: dict[str, Spec] = {}
        self._starts: dict[str, int] = {}
        for name, entry in msgspec.convert(listed, dict[str, _Entry]).items():
            start, end = entry.data_offsets
            if not start <= end <= data_bytes:
                raise ValueError(f"it ends before the tensor {printable(name)} does")
            self.specs[name] = Spec(entry.dtype, entry.shape, end - start)
            self._starts[name] = 8 + length + start

    def copy(self, names: list[str], target: Path) -> None:
        """Writes a file that has only these tensors."""
        with self.path.open("rb") as source, target.open("wb") as out:
            out.write(header({name: self.specs[name] for name in names}))
            for name in names:
                source.seek(self._starts[name])
                for left in range(self.specs[name].size, 0, -_COPY_BYTES):
                    out.write(source.read(min(left, _COPY_BYTES)))
