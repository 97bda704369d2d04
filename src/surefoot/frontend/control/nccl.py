"""Joins the group of a trainer that uses vLLM's weight transfer, which calls NCCL directly."""

import ctypes
import os
import pickletools
from ctypes import c_size_t, c_void_p

import torch
from torch import Tensor

from surefoot.frontend.control.transfer import NCCL_ID_BYTES

_UINT8, _FLOAT32, _SUM = 1, 7, 0  # NCCL's numbers for these.
_STREAM = c_void_p()  # CUDA's default, which torch uses too, so its copies wait for NCCL's work.


class _UniqueId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_byte * NCCL_ID_BYTES),)


def unique_id(pickled: bytes) -> bytes:
    """vLLM pickles the id. This finds it among the pickle's constants, and runs nothing."""
    for _, value, _ in pickletools.genops(pickled):
        if isinstance(value, bytes) and len(value) == NCCL_ID_BYTES:
            return value
    raise ValueError("The trainer has sent no NCCL id.")


class NcclGroup:
    def __init__(self, device: torch.device) -> None:
        library = os.environ.get("VLLM_NCCL_SO_PATH")
        if not library and device.type != "cuda":
            raise ValueError(
                "vLLM's weight transfer needs a GPU. On CPUs, use /init_weights_update_group with "
                'the backend "gloo", or /update_weights_from_disk.'
            )
        self._nccl = ctypes.CDLL(library or "libnccl.so.2")  # torch has loaded its own copy.
        self._nccl.ncclGetErrorString.restype = ctypes.c_char_p
        self._device = device
        self._communicator = c_void_p()

    def join(self, nccl_id: bytes, rank: int, world_size: int) -> None:
        zero = torch.zeros(1, device=self._device)  # This also creates the CUDA context.
        named = _UniqueId.from_buffer_copy(nccl_id)
        self._call("ncclCommInitRank", ctypes.byref(self._communicator), world_size, named, rank)
        self._in_place("ncclAllReduce", zero, _FLOAT32, _SUM)  # vLLM warms every group up so.
        zero.item()

    def broadcast(self, buffer: Tensor, sender: int) -> None:
        self._in_place("ncclBroadcast", buffer, _UINT8, sender)

    def _in_place(self, collective: str, tensor: Tensor, *options: int) -> None:
        data, count = c_void_p(tensor.data_ptr()), c_size_t(tensor.numel())
        self._call(collective, data, data, count, *options, self._communicator, _STREAM)

    def _call(self, function: str, *arguments: object) -> None:
        if status := getattr(self._nccl, function)(*arguments):
            raise RuntimeError(f"{function}: {self._nccl.ncclGetErrorString(status).decode()}")
