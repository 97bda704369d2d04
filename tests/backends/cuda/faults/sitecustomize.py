"""With this folder on PYTHONPATH, the device reports a CUDA error once, when a file appears."""

import os
import sys

if "surefoot.frontend.supervision.child" in sys.orig_argv:
    from surefoot.backends.cuda.device import Interpreter

    download = Interpreter.download

    def failing(self, tensor):
        if os.path.exists(flag := os.environ["FAULT_FLAG"]):
            os.remove(flag)
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        return download(self, tensor)

    Interpreter.download = failing
