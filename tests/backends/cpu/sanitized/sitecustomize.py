"""Makes every Python of `make sanitize` load the kernels from the sanitized build."""

import os
import sys
from importlib.machinery import PathFinder


class SanitizedKernels:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if not name.startswith(
            ("surefoot.backends.cpu._kernels_", "surefoot.backends.cpu._detect")
        ):
            return None
        if spec := PathFinder.find_spec(name, [os.environ["SANITIZED_KERNELS"]]):
            return spec
        raise ModuleNotFoundError(f"{name} has no sanitized build")  # Never the installed one.


sys.meta_path.insert(0, SanitizedKernels)
