"""A device for the interpreter that holds a pass to the rules of CUDA graphs."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from surefoot.backends.cuda.device import Graph, Interpreter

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
        self.replayed = []  # The padded row count of each replay.

    def upload(self, values, out=None):
        assert self._captured is None, "an upload during a capture"
        return super().upload(values, out)

    def download(self, tensor):
        assert self._captured is None, "a download during a capture"
        wait = super().download(tensor)

        def counted():
            self.waits += 1
            return wait()

        return counted

    def capture(self, passes):
        passes[-1]()  # A GPU runs each pass first. Here the smallest will do.
        pool = []
        with _OnlyAllocations(pool):
            graphs = super().capture(passes)
        self.captures += len(graphs)

        def spoiling(graph):
            def replay():
                for tensor in pool:
                    tensor.fill_(torch.nan if tensor.is_floating_point() else 2**30)
                self.replayed.append(len(graph.result))
                graph.replay()

            return Graph(replay, graph.result)

        return [spoiling(graph) for graph in graphs]
