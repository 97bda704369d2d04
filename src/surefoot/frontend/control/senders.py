"""The ways in which tensors come. Each writes them to a safetensors file."""

import base64
import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from surefoot.core.errors import InvalidRequest
from surefoot.frontend.control.tensor_files import Spec, header, spec_of
from surefoot.frontend.control.transfer import (
    NCCL_ID_BYTES,
    Join,
    TrainerGroup,
    check_room,
    one_by_one,
    packed,
)

NamedTensors = Mapping[str, Any] | Iterable[tuple[str, Any]]
Listed = tuple[Sequence[str], Sequence[object], Sequence[Sequence[int]]]  # Names, types, shapes.
S = TypeVar("S", bound=Struct)

_VLLM = ""  # The name of its one group. SGLang's groups have names that are not empty.
_Port = Annotated[int, Meta(ge=1, le=65535)]
_Rank = Annotated[int, Meta(ge=1, le=2**20)]  # Rank 0 is the trainer's.


class _GroupInfo(Struct, kw_only=True):
    """SGLang's description of a group."""

    master_address: str
    master_port: _Port
    rank_offset: _Rank
    world_size: _Rank
    group_name: Annotated[str, Meta(min_length=1)]
    backend: Literal["nccl", "gloo"]


class _InitInfo(Struct, kw_only=True):
    """vLLM's description of a group."""

    master_address: str = ""
    master_port: _Port | None = None
    rank_offset: _Rank
    world_size: _Rank
    nccl_unique_id_b64: str = ""
    packed: bool = False
    packed_buffer_size_bytes: Annotated[int, Meta(ge=1024)] = 2**30
    use_load_plan: bool | None = None  # No effect, but older senders lack it.


class _UpdateInfo(Struct, kw_only=True):
    """vLLM's description of some broadcasts. With no names, the sender's last one holds again."""

    names: list[str] = []
    dtype_names: list[str] = []
    shapes: list[list[int]] = []
    src: Annotated[int, Meta(ge=0)] = 0


def write_tensors(named: NamedTensors, path: Path) -> None:
    import torch

    tensors = dict(named)
    for name, tensor in tensors.items():
        if not (isinstance(name, str) and isinstance(tensor, torch.Tensor)):
            raise InvalidRequest(f"Expected a name and a tensor, but {name!r} is no such pair.")
    specs = {name: spec_of(name, each.dtype, list(each.shape)) for name, each in tensors.items()}
    with path.open("wb") as file:
        file.write(header(specs))
        for tensor in tensors.values():
            flat = tensor.detach().cpu().contiguous().view(-1)
            file.write(flat.view(torch.uint8).numpy().data)


class Trainers:
    """The groups that have been joined. Any thread may call its methods."""

    def __init__(self, ranks: int) -> None:
        self._ranks = ranks
        self._groups: dict[str, TrainerGroup] = {}
        self._buffer_bytes = 0  # Of vLLM's group, if it packs its tensors.
        self._last_specs: dict[int, dict[str, Spec]] = {}  # Of vLLM's group, by sender.

    def join(self, **fields: Any) -> None:
        info = _parsed(fields, _GroupInfo)
        address = info.master_address, info.master_port
        self._join(Join(info.backend, *address, info.rank_offset, info.world_size, info.group_name))

    def join_as_vllm(self, init_info: Mapping[str, Any]) -> None:
        info = _parsed(init_info, _InitInfo)
        if info.packed and info.use_load_plan is None:
            raise _old_packing()
        try:
            nccl_id = base64.b64decode(info.nccl_unique_id_b64, validate=True)
        except ValueError:
            nccl_id = b"?"
        if len(nccl_id) != (0 if info.master_address and info.master_port else NCCL_ID_BYTES):
            raise InvalidRequest(
                f"Give either `master_address` and `master_port`, or {NCCL_ID_BYTES} bytes in "
                "`nccl_unique_id_b64`."
            )
        self._buffer_bytes, self._last_specs = info.packed * info.packed_buffer_size_bytes, {}
        address = info.master_address, info.master_port or 0
        self._join(Join("vllm", *address, info.rank_offset, info.world_size, _VLLM, nccl_id))

    def receive(self, name: str, listed: Listed, load_format: str | None, path: Path) -> None:
        with self._receiving(name) as group:
            if load_format not in (None, "flattened_bucket"):
                raise InvalidRequest('`load_format` can only be "flattened_bucket".', "load_format")
            check_room(specs := _specs(*listed), path)
            sizes = [spec.size for spec in specs.values()]
            group.receive(specs, one_by_one([sum(sizes)] if load_format else sizes), 0, path)

    def receive_as_vllm(self, update_info: Mapping[str, Any], path: Path) -> None:
        with self._receiving(_VLLM) as group:
            info, buffer = _parsed(update_info, _UpdateInfo), self._buffer_bytes
            if update_info.get("packed"):
                raise _old_packing()
            specs = _specs(info.names, info.dtype_names, info.shapes)
            specs = self._last_specs[info.src] = specs or self._last_specs.get(info.src, {})
            check_room(specs, path)
            sizes = [spec.size for spec in specs.values()]
            group.receive(
                specs, packed(sizes, buffer) if buffer else one_by_one(sizes), info.src, path
            )

    def leave(self, name: str = _VLLM) -> None:
        if group := self._groups.pop(name, None):
            group.close()

    def close(self) -> None:
        for name in list(self._groups):
            self.leave(name)

    def _join(self, join: Join) -> None:
        if join.rank + self._ranks > join.world_size:
            raise InvalidRequest(
                f"This server joins with {self._ranks} rank(s), from rank {join.rank} on, so "
                f"`world_size` must be at least {join.rank + self._ranks}.",
                "world_size",
            )
        self.leave(join.name)  # Its trainer may have died, and this be the next.
        group = self._groups[join.name] = TrainerGroup()
        group.join(join, self._ranks)

    @contextlib.contextmanager
    def _receiving(self, name: str) -> Iterator[TrainerGroup]:
        """Any failure ends the group, since its broadcasts would be taken for the next call's."""
        if not (group := self._groups.get(name)) or group.closed:
            call = "init_weight_transfer_engine" if name == _VLLM else "init_weights_update_group"
            raise InvalidRequest(f"There is no such group, or it has failed. Call {call} first.")
        with group.turn:
            try:
                yield group
            except BaseException:
                group.close()
                raise


def _specs(
    names: Sequence[str], dtypes: Sequence[object], shapes: Sequence[Sequence[int]]
) -> dict[str, Spec]:
    if not len(set(names)) == len(names) == len(dtypes) == len(shapes):
        raise InvalidRequest("Each tensor needs a name of its own, a type and a shape.")
    listed = zip(names, dtypes, shapes, strict=True)
    return {name: spec_of(name, dtype, list(shape)) for name, dtype, shape in listed}


def _parsed(fields: Mapping[str, Any], kind: type[S]) -> S:
    try:
        return msgspec.convert(fields, kind)
    except msgspec.ValidationError as error:
        raise InvalidRequest(f"The transfer's description is invalid: {error}.") from None


def _old_packing() -> InvalidRequest:
    return InvalidRequest(
        "The sender packs tensors as vLLM did before 0.35. Upgrade it, or turn `packed` off."
    )
