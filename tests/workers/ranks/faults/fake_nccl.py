"""A stand-in for torch's ProcessGroupNCCL, on gloo. It blocks and fails as that does.

A file named FAULT-RANK in the folder makes that rank meet that fault, once.
"""

import os
import signal
import threading
import time
from types import SimpleNamespace

from torch import distributed
from torch._C._distributed_c10d import ErrorType

from surefoot.backends.ranks import RankSpec
from surefoot.backends.ranks import distributed as ours

# With any of these on, one of torch's threads may end the process. All are on by default.
FATAL = ["ASYNC_ERROR_HANDLING", "RETHROW_CUDA_ERRORS", "ENABLE_MONITORING"]


def install(folder, patch):
    class ProcessGroupNCCL:
        Options = SimpleNamespace

        def __init__(self, store, rank, size, options):
            self._fatal = any(os.environ.get(f"TORCH_NCCL_{name}") != "0" for name in FATAL)
            self._connect = lambda: ours._gloo(RankSpec(rank, size, ""), store, options._timeout)
            self._rank, self._gloo = rank, None
            self._error, self._aborted = ErrorType.SUCCESS, threading.Event()

        def alltoall_base(self, *arguments):
            if self._gloo is None:
                if self._meets("killed-connecting"):
                    os.kill(os.getpid(), signal.SIGKILL)
                if self._meets("stuck-connecting"):
                    threading.Event().wait()  # Neither the timeout nor `abort` reaches it.
                self._gloo = self._connect()
            elif self._meets("raises"):
                raise distributed.DistBackendError("NCCL error: unhandled cuda error\nCUDA failed")
            elif self._meets("network-error"):
                if self._fatal:
                    (folder / "process-ended").touch()
                self._error = ErrorType.COMM_ERROR
                self._aborted.wait()
            work = None if self._aborted.is_set() else self._gloo.alltoall_base(*arguments)
            return SimpleNamespace(wait=lambda: self._wait(work))

        def _wait(self, work):
            """A kernel notices no dead peer. An abort ends it, with garbage and no error."""
            while not self._aborted.is_set():
                if work.is_completed():
                    try:
                        return work.wait()
                    except RuntimeError:
                        self._aborted.wait()
                time.sleep(1e-4)

        def get_error(self):
            return self._error

        def abort(self):
            self._aborted.set()

        def _set_default_timeout(self, timeout):
            self._gloo._set_default_timeout(timeout)

        def _meets(self, fault):
            switch = folder / f"{fault}-{self._rank}"
            if met := switch.exists():
                switch.unlink()
            return met

    patch(distributed, "ProcessGroupNCCL", ProcessGroupNCCL)
    patch(ours, "_TRANSPORTS", {"cpu": "nccl"})
