"""The same tests run on a GPU, or under Triton's interpreter with fewer cases and smaller sizes."""

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

from surefoot.backends.cuda.backend import CudaBackend
from surefoot.backends.cuda.device import Gpu, Interpreter
from surefoot.backends.cuda.self_check import TOLERANCE

ON_GPU = not triton.knobs.runtime.interpret
PRECISIONS = ["bfloat16", "float16", "float32"] if ON_GPU else ["float16", "float32"]

needs_gpu = pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
needs_interpreter = pytest.mark.skipif(ON_GPU, reason="runs under the interpreter alone")


def new_device():
    return Gpu(0) if ON_GPU else Interpreter()


def opened(precision, kv_format=None):
    """Without the self-check, so that one wrong kernel fails only its own tests."""
    return CudaBackend(precision, new_device(), kv_format=kv_format)


def with_precisions(name, values, first=None, quick=None):
    """Each value in every precision on a GPU. Under the interpreter, the precisions alternate.

    `make gpu` has time only for bfloat16 and, if given, the `first` values. All values but the
    `quick` one are marked slow.
    """
    cases = []
    for index, value in enumerate(values):
        for precision in PRECISIONS if ON_GPU else [PRECISIONS[index % 2]]:
            later = ON_GPU and (precision != "bfloat16" or value not in (first or values))
            marks = [pytest.mark.exhaustive] * later + [pytest.mark.slow] * (value != quick)
            cases.append(pytest.param(value, precision, marks=marks))
    return pytest.mark.parametrize((name, "precision"), cases)


def assert_close(ours, expected, precision):
    assert ours.shape == expected.shape
    error = (ours.cpu() - expected).norm(dim=1) / expected.norm(dim=1)
    assert error.max() < TOLERANCE[precision], error


def filled(cache, value):
    """A KV of this or of the reference backend. In integers, all bits set stand for a NaN."""
    for tensor in [cache] if isinstance(cache, torch.Tensor) else cache.tensors:
        tensor.fill_(value if tensor.is_floating_point() else -(value != 0))
    return cache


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
