"""The same tests run on a GPU, or under Triton's interpreter with fewer cases and smaller sizes."""

from itertools import product
from unittest import SkipTest

import numpy as np
import torch
import triton
import triton.language as tl

from surefoot.backends import open_backend
from surefoot.backends.cuda.check import TOLERANCE
from surefoot.core.config import EngineConfig

ON_GPU = not triton.knobs.runtime.interpret
PRECISIONS = ["bfloat16", "float16", "float32"] if ON_GPU else ["float16", "float32"]


def opened(precision):
    return open_backend(EngineConfig(model="", device="cuda"), precision)


def cases(*listed, **axes):
    """Parametrize a test, for pytest and for run.py: with dicts, or with every combination."""

    def decorate(test):
        test.cases = listed or [dict(zip(axes, v, strict=True)) for v in product(*axes.values())]
        return test

    return decorate


def spread(name, values):
    """Each value in every precision on a GPU. Under the interpreter, the precisions take turns."""
    return cases(
        *(
            {name: value, "precision": precision}
            for index, value in enumerate(values)
            for precision in (PRECISIONS if ON_GPU else [PRECISIONS[index % 2]])
        )
    )


def case_id(case):
    return "-".join(case_id(v) if isinstance(v, dict) else str(v) for v in case.values())


def require(condition, what):
    if not condition:
        raise SkipTest(f"needs {what}")


def assert_close(ours, expected, precision):
    assert ours.shape == expected.shape
    error = (ours.cpu() - expected).norm(dim=1) / expected.norm(dim=1)
    assert error.max() < TOLERANCE[precision], error


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def adjust_interpreter():
    from triton.runtime import interpreter

    def dot(self, a, b, sums, *options):
        """Numpy's order of adding changes with the shapes. In float64 that does not show."""
        exact = a.data.astype(np.float64) @ b.data.astype(np.float64) + sums.data
        return interpreter.TensorHandle(exact.astype(np.float32), sums.dtype.scalar)

    cast = interpreter.InterpreterBuilder.cast_impl

    def exact_cast(self, source, to):
        """The interpreter's own loses bfloat16's subnormal numbers."""
        if (source.dtype.scalar, to.scalar) != (tl.bfloat16, tl.float32):
            return cast(self, source, to)
        widened = (source.data.astype(np.uint32) << 16).view(np.float32)
        return interpreter.TensorHandle(widened, to.scalar)

    patch = interpreter._patch_lang

    def patch_once(function):
        """A launch patches the language, and every call within it would again, at 2 ms each."""
        if not tl.core.is_builtin(tl.load) and not tl.core.is_builtin(tl.core.load):
            return interpreter._LangPatchScope()
        return patch(function)

    interpreter.InterpreterBuilder.create_dot = dot
    interpreter.InterpreterBuilder.cast_impl = exact_cast
    interpreter._patch_lang = patch_once


if not ON_GPU:
    adjust_interpreter()
