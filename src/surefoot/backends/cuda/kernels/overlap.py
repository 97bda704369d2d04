"""Programmatic dependent launch: from Hopper on, a kernel starts while earlier ones still run.

So a kernel must `wait` before it writes, and before it reads what another kernel may have written.
At least one program must do so, or the kernel could end before an earlier one does.
"""

import triton
import triton.language as tl
from triton.language.extra import cuda
from triton.language.target_info import cuda_capability_geq

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.constexpr_function
def overlaps():
    return not INTERPRETED and cuda_capability_geq(9)


@triton.jit
def release():
    """The next kernel starts once every program of this one has come here, or has ended."""
    if overlaps():
        cuda.gdc_launch_dependents()


@triton.jit
def wait():
    """Until all earlier kernels have ended."""
    if overlaps():
        cuda.gdc_wait()


@triton.jit
def begin():
    release()
    wait()


@triton.jit
def prefetch(start, size):
    """Ask for some bytes to be brought into the L2 cache. Both numbers are multiples of 16."""
    if overlaps():
        tl.inline_asm_elementwise(
            "{ .reg .pred first; mov.u32 $0, %tid.x; setp.eq.u32 first, $0, 0;"
            " @first cp.async.bulk.prefetch.L2.global [$1], $2; }",
            "=&r,l,r",
            [start.to(tl.int64), size],
            tl.int32,
            is_pure=False,
            pack=1,
        )
