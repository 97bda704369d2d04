"""The metadata of a GGUF model, and where its tensors lie. Nothing here needs torch."""

import math
import struct
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import msgspec
import numpy as np
from gguf import (
    GGML_QUANT_SIZES,
    GGMLQuantizationType,
    GGUFReader,
    GGUFValueType,
    ReaderField,
    quants,
)

from surefoot.checkpoints.files import check_file_type, is_gguf, printable, unreadable
from surefoot.checkpoints.gguf.finding import PART, part_names
from surefoot.core.errors import CheckpointError

_LENGTH = struct.Struct("<Q")
_REQUIRED: Any = object()

T = TypeVar("T")


class Stored(NamedTuple):
    """A tensor. Its last axis is cut into blocks of one type."""

    name: str
    type: GGMLQuantizationType
    shape: tuple[int, ...]
    path: Path
    offset: int

    @property
    def block_size(self) -> int:
        return int(GGML_QUANT_SIZES[self.type][0])

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) // self.block_size * int(GGML_QUANT_SIZES[self.type][1])

    def blocks(self) -> Any:
        """`[rows, blocks, bytes]`, mapped. Only the pages that are read become resident."""
        shape = math.prod(self.shape[:-1]), self.shape[-1] // self.block_size, -1
        try:
            return np.memmap(self.path, np.uint8, "r", self.offset, self.nbytes).reshape(shape)
        except OSError as error:
            raise unreadable(self.path, error) from error
        except ValueError as error:
            raise self.error("is truncated") from error

    def floats(self, blocks: Any = None) -> Any:
        """Some of its `blocks` as float32 rows, or else the whole tensor."""
        rows = self.blocks() if blocks is None else blocks
        try:
            with np.errstate(all="ignore"):
                values = quants.dequantize(np.array(rows).reshape(len(rows), -1), self.type)
        except NotImplementedError as error:
            raise CheckpointError(
                f"{self.path}: the tensor {printable(self.name)} is of type {self.type.name}, "
                "which cannot be read. Use another quantization of the model."
            ) from error
        if not np.isfinite(values).all():
            raise self.error("is damaged: some of its values are not finite")
        return values.reshape(self.shape) if blocks is None else values

    def error(self, problem: str) -> CheckpointError:
        return CheckpointError(
            f"{self.path}: the tensor {printable(self.name)} {problem}. Download the file again."
        )


class Header:
    """Of a whole model: `path` is its only file, or the first of its parts."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._metadata, tensors = _read(path)
        self.paths = [path, *self._later_parts()]
        for part in self.paths[1:]:
            tensors += _read(part)[1]
        self.tensors = {tensor.name: tensor for tensor in tensors}
        if len(self.tensors) != self.get("split.tensors.count", int, len(tensors)):
            raise CheckpointError(
                f"The parts of {path} are of different models. Download them again."
            )
        self.architecture = self.get("general.architecture", str)

    def get(self, key: str, kind: type[T], default: T = _REQUIRED) -> T:
        """A key that starts with a dot is the architecture's own."""
        key = self.architecture + key if key.startswith(".") else key
        if key not in self._metadata:
            if default is _REQUIRED:
                raise CheckpointError(f"{self.path} lacks the metadata {printable(key)}.")
            return default
        value = self._metadata[key]
        try:
            return msgspec.convert(value.decode() if isinstance(value, _Strings) else value, kind)
        except ValueError as error:
            raise CheckpointError(f"{self.path} is damaged: in {key}, {error}.") from error

    def find(self, key: str) -> Any:
        """A value of any type, or None."""
        return self.get(key, object, None)

    def tensor(self, name: str) -> Stored:
        if name not in self.tensors:
            raise CheckpointError(f"{self.path} has no tensor {name}.")
        return self.tensors[name]

    def _later_parts(self) -> list[Path]:
        count = self.get("split.count", int, 1)
        if count <= 1:
            return []
        if self.get("split.no", int, 0) or not PART.search(self.path.name):
            raise CheckpointError(
                f"{self.path} is one of {count} parts. They need their original names, which end "
                f"like -00001-of-{count:05}.gguf."
            )
        paths = [self.path.with_name(name) for name in part_names(self.path.name)[1:]]
        if missing := next((path for path in paths if not path.is_file()), None):
            raise CheckpointError(f"{missing} is missing: the model has {count} parts.")
        return paths


class _Strings(NamedTuple):
    """An array that is decoded only if it is asked for, as few readers need the vocabulary."""

    data: bytes
    size: int

    def decode(self) -> list[str]:
        spans = _spans(self.data, 0, self.size)
        return [self.data[start:end].decode(errors="replace") for start, end in spans]


def _spans(data: Any, end: int, count: int) -> Iterator[tuple[int, int]]:
    """Where each of `count` strings lies. Each follows its length."""
    for _ in range(count):
        start = end + _LENGTH.size
        end = start + _LENGTH.unpack_from(data, end)[0]
        yield start, end


class _Reader(GGUFReader):
    """The package's reader takes many seconds over a vocabulary, since it makes arrays of each
    entry. It also reads on past the end of a file, for ever if a count is damaged."""

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        if offset + int(count) * np.dtype(dtype).itemsize > len(self.data):
            raise EOFError
        return super()._get(offset, dtype, count, override_order)

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if self.byte_order != "I":
            raise ValueError("it is big-endian")
        if raw_type != GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        kind = GGUFValueType(self._get(orig_offs, np.uint32)[0])
        count, start = int(self._get(orig_offs + 4, np.uint64)[0]), orig_offs + 12
        if kind == GGUFValueType.STRING:
            spans = _spans(memoryview(self.data), start, count)  # type: ignore[arg-type]
            data = self._get(start, np.uint8, max((end for _, end in spans), default=start) - start)
            values = np.empty(1, object)
            values[0] = _Strings(data.tobytes(), count)
            return 12 + data.nbytes, [values], [0], [kind.UINT8]  # Handed on like one number.
        values = self._get(start, self.gguf_scalar_to_np[kind], count)
        return 12 + values.nbytes, [values], [0], [GGUFValueType.ARRAY, kind]

    def _build_tensors(self, start_offs: int, fields: Any) -> None:
        self.entries = [(field.name, *field.parts[3:]) for field in fields]


def _read(path: Path) -> tuple[dict[str, Any], list[Stored]]:
    check_file_type(path)
    if not is_gguf(path):
        raise _damaged(path, "damaged, or not a GGUF file")
    try:
        size, reader = path.stat().st_size, _Reader(path)
        metadata = {key: _value(field) for key, field in reader.fields.items()}
    except OSError as error:
        raise unreadable(path, error) from error
    except (EOFError, struct.error, OverflowError) as error:
        raise _damaged(path, "truncated or damaged: its header runs past its end") from error
    except (ValueError, KeyError) as error:
        raise _damaged(path, f"damaged ({printable(error)[:200]})") from error

    tensors = []
    for name, axes, (kind,), (offset,) in reader.entries:
        if kind not in GGML_QUANT_SIZES:
            raise CheckpointError(
                f"{path}: the tensor {printable(name)} is of type {kind}, which the gguf package "
                "does not know. The file is damaged, or needs a newer package."
            )
        shape, start = tuple(reversed(axes.tolist())), int(reader.data_offset) + int(offset)
        tensor = Stored(name, GGMLQuantizationType(kind), shape, path, start)
        if not shape or 0 in shape or shape[-1] % tensor.block_size or start % reader.alignment:
            raise tensor.error("is damaged: it has an impossible shape or place")
        tensors.append(tensor)
    tensors.sort(key=lambda tensor: tensor.offset)
    for tensor, following in pairwise(tensors):
        if tensor.offset + tensor.nbytes > following.offset:
            raise tensor.error("is damaged: it overlaps the next one")
    if tensors and size < (needed := tensors[-1].offset + tensors[-1].nbytes):
        raise _damaged(path, f"truncated: it has {size:,} of {needed:,} bytes")
    return metadata, tensors


def _value(field: ReaderField) -> Any:
    """The shortest decimal that gives a float32 is, as a rule, what config.json said."""
    if field.types == [GGUFValueType.FLOAT32]:
        return float(str(np.float32(field.contents())))
    return field.contents()


def _damaged(path: Path, problem: str) -> CheckpointError:
    return CheckpointError(f"{path} is {problem}. Download it again.")
