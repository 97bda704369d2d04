"""Where kernels run: on a GPU, or under Triton's interpreter. Nothing else here calls CUDA."""

import functools
import gc
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
from numpy.typing import ArrayLike
from torch import Tensor

from surefoot.backends.faults import device_errors
from surefoot.backends.ops import DeviceMemory

# For what torch does not count: the context, the kernels' code, graphs, and NCCL's buffers.
_UNCOUNTED_BYTES = 768 << 20
_PIPELINE_BYTES = 200 << 10  # The most shared memory that a loop's pipeline takes.


# Returns the copy. It waits for the work that was queued before the copy, but not for later work.
Download = Callable[[], np.ndarray[Any, Any]]


class Graph(NamedTuple):
    replay: Callable[[], None]
    result: Tensor


class Device(ABC):
    """All work is queued on one stream, and runs in order."""

    torch_device: torch.device
    name: str  # Part of the fingerprint: another name may mean other bits.
    capability: tuple[int, int]
    shared_bytes: int  # The shared memory that one program may use.
    multiprocessors: int
    overlaps = False  # Whether a kernel may start early, as `kernels.overlap` describes.
    needs_self_check = True
    progress = 0

    @contextmanager
    def guard(self) -> Iterator[None]:
        """Select this device, and turn its errors into `MemoryError` or `DeviceFault`."""
        with device_errors(), self._current():
            yield

    def empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.torch_device)

    def launch(self, kernel: Any, grid: Sequence[int], *arguments: Any, **constants: Any) -> None:
        # The compiler might fuse a multiply and an add in one variant of a kernel, and not another.
        options = {"enable_fp_fusion": False, "launch_pdl": self.overlaps}
        self.enqueue(functools.partial(kernel[tuple(grid)], **options, **constants), *arguments)

    def enqueue(self, work: Callable[..., object], *arguments: Any) -> None:
        """Queue work that a graph can capture: it only writes to tensors that already exist."""
        self.progress += 1
        work(*arguments)

    def stages(self, stage_bytes: int, most: int, other_bytes: int = 0) -> int:
        """How many iterations of a loop can have their loads in shared memory at once."""
        room = min(self.shared_bytes, _PIPELINE_BYTES) - other_bytes
        return max(1, min(most, room // stage_bytes))

    def upload(self, values: ArrayLike, out: Tensor | None = None) -> Tensor:
        """Copy integers to the device, or to the start of `out`, without waiting for the queue.

        The copy takes its turn in the queue, so work that is still in flight reads the old `out`.
        """
        host = self._pinned(torch.from_numpy(np.asarray(values)))
        out = self.empty(len(host), dtype=host.dtype) if out is None else out
        out[: len(host)].copy_(host, non_blocking=True)
        return out

    def download(self, tensor: Tensor) -> Download:
        """Queue a copy to the host."""
        return tensor.clone().numpy

    def profile(self, step: Callable[[], None], utilization: float) -> DeviceMemory | None:
        return None

    @abstractmethod
    def capture(self, passes: Sequence[Callable[[], Tensor]]) -> list[Graph]:
        """The graphs may share memory: a result lasts until any of them is replayed."""

    def _current(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def _pinned(self, host: Tensor) -> Tensor:
        return host


class Gpu(Device):
    def __init__(self, index: int) -> None:
        torch.cuda.set_device(index)  # NCCL takes the current device for the rank's own.
        properties: Any = torch.cuda.get_device_properties(
            index
        )  # Its stub lacks some of the fields.
        self.torch_device = torch.device("cuda", index)
        self.name = f"cuda ({properties.name}, Triton {triton.__version__})"
        self.shared_bytes = properties.shared_memory_per_block_optin
        self.multiprocessors = properties.multi_processor_count
        self.capability = torch.cuda.get_device_capability(index)
        self.overlaps = self.capability >= (9, 0)
        self._uuid = str(properties.uuid)
        self._others_bytes = self._release_unused()  # Held by other engines in this process.

    def download(self, tensor: Tensor) -> Download:
        host = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
        host.copy_(tensor, non_blocking=True)
        done = torch.cuda.current_stream(self.torch_device).record_event()

        def wait() -> np.ndarray[Any, Any]:
            with self.guard():  # This is where the fault of a queued kernel shows.
                done.synchronize()
            return host.numpy()

        return wait

    def profile(self, step: Callable[[], None], utilization: float) -> DeviceMemory:
        before = self._release_unused()
        torch.cuda.reset_peak_memory_stats(self.torch_device)
        step()
        peak = torch.cuda.max_memory_reserved(self.torch_device) - before
        own = self._release_unused() - self._others_bytes
        free, total = torch.cuda.mem_get_info(self.torch_device)
        free = min(free, int(utilization * total) - own) - _UNCOUNTED_BYTES
        return DeviceMemory(self._uuid, peak, total, max(free, 0))

    def capture(self, passes: Sequence[Callable[[], Tensor]]) -> list[Graph]:
        pool, graphs = torch.cuda.graph_pool_handle(), []
        for run in passes:
            run()  # Compiles and loads the kernels, and uploads tables, which a capture forbids.
        for run in passes:
            graph = torch.cuda.CUDAGraph()
            # Other threads, NCCL's watchdog among them, may go on calling CUDA.
            with _gc_disabled(), torch.cuda.graph(graph, pool, capture_error_mode="thread_local"):
                result = run()
            graphs.append(Graph(graph.replay, result))
        return graphs

    def _current(self) -> AbstractContextManager[Any]:
        return torch.cuda.device(
            self.torch_device
        )  # Triton launches on the calling thread's device.

    def _pinned(self, host: Tensor) -> Tensor:
        return host.pin_memory()  # Torch does not reuse pinned memory until its copy has run.

    def _release_unused(self) -> int:
        """Empty torch's cache. Returns the bytes that torch still holds."""
        gc.collect()
        torch.cuda.synchronize(self.torch_device)
        torch.cuda.empty_cache()
        return torch.cuda.memory_reserved(self.torch_device)


class Interpreter(Device):
    """Runs kernels on the CPU, very slowly. Like a GPU's, its graphs replay on fixed buffers."""

    torch_device = torch.device("cpu")
    name = "cuda (Triton's interpreter)"
    capability = 9, 0
    shared_bytes = 99 << 10
    multiprocessors = 1
    needs_self_check = False  # It would slow every start, and the tests cover the interpreter.

    def __init__(self) -> None:
        self._captured: list[Callable[[], object]] | None = None

    def enqueue(self, work: Callable[..., object], *arguments: Any) -> None:
        if self._captured is not None:
            self._captured.append(functools.partial(work, *arguments))
            return
        with np.errstate(all="ignore"):  # Kernels compute with infinities, and in masked lanes.
            super().enqueue(work, *arguments)

    def capture(self, passes: Sequence[Callable[[], Tensor]]) -> list[Graph]:
        graphs = []
        try:
            for run in passes:
                self._captured = []
                graphs.append(Graph(functools.partial(self._replay, self._captured), run()))
        finally:
            self._captured = None
        return graphs

    def _replay(self, captured: Sequence[Callable[[], object]]) -> None:
        for work in captured:
            self.enqueue(work)


@contextmanager
def _gc_disabled() -> Iterator[None]:
    """The collector might destroy an old graph, which is not allowed during a capture."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def pointer_offset(start: Tensor | None, end: Tensor | None) -> int:
    """In elements. With offsets, one launch reaches many tensors. Each must start an allocation."""
    if start is None or end is None:
        return 0
    elements = (end.data_ptr() - start.data_ptr()) // start.itemsize
    assert elements % 16 == 0, "the kernels assume this alignment"
    return elements
