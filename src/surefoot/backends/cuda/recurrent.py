"""Holds the recurrent layers' states, and launches their kernels."""

from abc import ABC, abstractmethod
from array import array
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from triton import cdiv, next_power_of_2

from surefoot.backends.cuda.device import Device, pointer_offset
from surefoot.backends.cuda.kernels import recurrent as kernels
from surefoot.backends.cuda.metadata import Rows
from surefoot.backends.cuda.rowwise import launch_tiles
from surefoot.backends.cuda.scans import CHAINS, PATHS, replay_scans
from surefoot.backends.ops import Convolution, LinearAttention, Recurrent
from surefoot.core.batch import Replay

_SAVED_COLUMNS = 512  # Of a convolution's inputs, per program.
_PREPARED_ROWS = 8
# With keys of 128, a thread has 64 values of the state: 16 keys of 4 columns.
_STATE_TILE = 2048
_SLICE = 32
_STAGES = 5  # A step's source is loaded ahead of its inputs, and those ahead of their use.
_PROGRAMS = 12  # As many of `scan_states` as fit a multiprocessor's registers.


class States(ABC):
    """The `RecurrentCache` of one op. One allocation holds its scratch slots and its states."""

    shape: tuple[Any, ...]  # What layers must have in common to share a replay's launch.

    def __init__(self, device: Device, layer: Recurrent, states: int, scratch_floats: int) -> None:
        first_state = _aligned(max(scratch_floats, 1))
        self._device = device
        self.scratch = device.empty(first_state + max(states * layer.state_floats, 1))
        self.states = self.scratch[first_state:]
        self._no_offset = device.upload(array("q", [0]))

    @abstractmethod
    def replay(self, scans: Tensor, count: int, offsets: Tensor) -> None:
        """Run `count` scans in each of the caches that lie at these offsets from this one."""

    def _grid(self, pieces: int, scans: int, layers: int) -> tuple[int, int, int]:
        """A scan takes `pieces` programs. Those along the second axis take the scans in turn."""
        fitting = max(1, _PROGRAMS * self._device.multiprocessors // (pieces * layers))
        return pieces, min(scans, fitting), layers


class ConvolutionStates(States):
    def __init__(self, device: Device, layer: Convolution, states: int, scratch: int) -> None:
        super().__init__(device, layer, states, scratch * layer.row_floats)
        self._layer, self.shape = layer, tuple(layer.weight.shape)
        self._weight = layer.weight.contiguous()

    def __call__(self, x: Tensor, rows: Rows) -> Tensor:
        layer, out = self._layer, self._device.empty(*x.shape)
        launch_tiles(
            *(self._device, kernels.convolve, x.shape, x, self._weight, layer.bias),
            *(self.states, self.scratch, _scans(rows), out),
            TAPS=len(layer.weight),
            ACTIVATION=layer.activation,
        )
        # A launch of its own, since a sequence's new state replaces the one that its rows read.
        self._save(x, _scans(rows), rows.padded, self._no_offset)
        return out

    def replay(self, scans: Tensor, count: int, offsets: Tensor) -> None:
        self._save(self.scratch, scans, count, offsets)

    def _save(self, x: Tensor, scans: Tensor, count: int, offsets: Tensor) -> None:
        taps, width = self.shape
        self._device.launch(
            kernels.save_inputs,
            self._grid(cdiv(width, _SAVED_COLUMNS), count, len(offsets)),
            *(x, self.states, self.scratch, offsets, scans, width),
            HELD=taps - 1,
            ROWS=next_power_of_2(max(taps - 1, 1)),
            COLUMNS=_SAVED_COLUMNS,
        )


class LinearAttentionStates(States):
    def __init__(self, device: Device, layer: LinearAttention, states: int, scratch: int) -> None:
        self._constants = {
            "DELTA": layer.rule == "delta",
            "HEADS": layer.heads,
            "KEY_HEADS": layer.key_heads,
            "KEY_DIM": layer.key_dim,
            "VALUE_DIM": layer.value_dim,
            "RECORD": _aligned(layer.row_floats),
        }
        super().__init__(device, layer, states, scratch * self._constants["RECORD"])
        self._layer, self.shape = layer, tuple(self._constants.values())

    def __call__(self, qkv: Tensor, gates: Tensor, rows: Rows) -> Tensor:
        device, layer, count, scans = self._device, self._layer, rows.padded, _scans(rows)
        queries = device.empty(count, layer.key_heads * layer.key_dim)
        records = device.empty(count, self._constants["RECORD"])
        out = device.empty(count, layer.heads * layer.value_dim)
        device.launch(
            kernels.prepare_scan,
            (cdiv(count, _PREPARED_ROWS), layer.key_heads),
            *(qkv, gates, layer.a, layer.dt_bias, *map(float, layer.dt_limits), scans),
            *(queries, records, self.scratch, out, count),
            **self._constants,
            ROWS=_PREPARED_ROWS,
            num_warps=8,
        )
        for scan_list in (CHAINS, PATHS):
            self._scan((queries, records, out), scans, scan_list, count, self._no_offset)
        return out

    def replay(self, scans: Tensor, count: int, offsets: Tensor) -> None:
        # A replay has no rows. With None for their tensors, Triton would compile another kernel.
        self._scan((self.scratch,) * 3, scans, CHAINS, count, offsets)

    def _scan(
        self, rows: tuple[Tensor, ...], scans: Tensor, scan_list: int, count: int, offsets: Tensor
    ) -> None:
        layer, keys = self._layer, max(_SLICE, next_power_of_2(self._layer.key_dim))
        columns = max(4, min(_STATE_TILE // keys, next_power_of_2(layer.value_dim)))
        self._device.launch(
            kernels.scan_states,
            self._grid(layer.heads * cdiv(layer.value_dim, columns), count, len(offsets)),
            *(*rows, layer.d, self.states, self.scratch, offsets, scans, scan_list),
            **self._constants,
            COLUMNS=columns,
            SLICE=_SLICE,
            STAGES=_STAGES,
            num_warps=1,
        )


def new_states(device: Device, layer: Recurrent, states: int, scratch: int) -> States:
    if isinstance(layer, Convolution):
        return ConvolutionStates(device, layer, states, scratch)
    return LinearAttentionStates(device, layer, states, scratch)


def replay(device: Device, caches: Sequence[States], replays: Sequence[Replay]) -> None:
    """One launch serves all layers of one shape."""
    scans, alike = device.upload(replay_scans(replays)), defaultdict(list)
    for cache in caches:
        alike[cache.shape, cache.states.storage_offset()].append(cache)
    for first, *others in alike.values():
        offsets = [0, *(pointer_offset(first.scratch, cache.scratch) for cache in others)]
        first.replay(scans, len(replays), device.upload(array("q", offsets)))


def _scans(rows: Rows) -> Tensor:
    assert rows.scans is not None, "a recurrent cache must be made before its pass is compiled"
    return rows.scans


def _aligned(floats: int) -> int:
    """So that the kernels can load four floats at once."""
    return floats + -floats % 16
