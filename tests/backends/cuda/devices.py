"""Devices that stand in for a GPU, and refuse what it would refuse."""

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from surefoot.backends.cuda.device import Device, Graph, Interpreter
from surefoot.backends.ops import DeviceMemory

_ALLOCATIONS = torch.ops.aten.empty.memory_format, torch.ops.aten.empty_like.default


class _OnlyAllocations(TorchDispatchMode):
    """Work that does not go through the device's queue would be missing from a replay."""

    def __init__(self, pool):
        super().__init__()
        self._pool = pool

    def __torch_dispatch__(self, op, types, arguments=(), options=None):
        assert op in _ALLOCATIONS or op.is_view, f"{op} ran during a capture"
        result = op(*arguments, **options or {})
        if op in _ALLOCATIONS:
            self._pool.append(result)
        return result


class StrictDevice(Interpreter):
    """Nothing may be sent, read or awaited in a capture. A replay spoils all the graphs' memory."""

    def __init__(self):
        super().__init__()
        self.captures = self.waits = 0
        self.capturing = False
        self.replayed = []  # The padded row count of each replay.

    def upload(self, values, out=None):
        assert not self.capturing, "an upload during a capture"
        return super().upload(values, out)

    def download(self, tensor):
        assert not self.capturing, "a download during a capture"
        wait = super().download(tensor)

        def counted():
            self.waits += 1
            return wait()

        return counted

    def capture(self, passes):
        passes[-1]()  # A GPU runs each pass first. Here the smallest will do.
        pool, self.capturing = [], True
        with _OnlyAllocations(pool):
            graphs = super().capture(passes)
        self.capturing = False
        self.captures += len(graphs)

        def spoiling(graph):
            def replay():
                for tensor in pool:
                    tensor.fill_(torch.nan if tensor.is_floating_point() else 2**30)
                self.replayed.append(len(graph.result))
                graph.replay()

            return Graph(replay, graph.result)

        return [spoiling(graph) for graph in graphs]


class MetaDevice(Device):
    """Computes nothing, on torch's meta device, and downloads zeros. Code that reads a tensor in
    any other way fails, and so does a launch with a tensor that was left on the host."""

    torch_device, name, shared_bytes, multiprocessors = torch.device("meta"), "meta", 99 << 10, 1
    capability, needs_self_check = (9, 0), False

    def __init__(self):
        self.most_rows = 0
        self.events = []  # The name of each kernel that is launched, and "wait".

    def launch(self, kernel, grid, *arguments, **constants):
        assert all(each.is_meta for each in arguments if isinstance(each, torch.Tensor)), kernel
        self.most_rows = max(self.most_rows, len(arguments[0]) * (kernel.__name__ == "norm"))
        self.events.append(kernel.__name__)

    def download(self, tensor):
        return lambda: self.events.append("wait") or np.zeros(tensor.shape, np.int32)

    def profile(self, step, utilization):
        step()
        return DeviceMemory("meta", step=1 << 20, total=8 << 20, free=int(utilization * (8 << 20)))

    def capture(self, passes):
        raise NotImplementedError


class NoBlockingCopies(TorchDispatchMode):
    """On a GPU, a blocking copy from the host waits for all work that has been queued."""

    def __torch_dispatch__(self, op, types, arguments=(), options=None):
        result = op(*arguments, **options or {})
        if op == torch.ops.aten.copy_.default:
            _, source, non_blocking = (*arguments, False)[:3]
        elif op == torch.ops.aten._to_copy.default:
            source, non_blocking = arguments[0], options.get("non_blocking")
        else:
            return result
        assert non_blocking or source.device == result.device, "a blocking copy"
        return result
