"""CPUs that this machine is not: through qemu-user, or with their instructions in plain C++."""

import platform
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

HERE = Path(__file__).parent
CSRC = HERE.parents[2] / "csrc"
BF16 = "2"  # A result's name ends with the number of its `Format`.


def needs(*programs):
    missing = [program for program in programs if not shutil.which(program)]
    return pytest.mark.skipif(bool(missing), reason=f"needs {', '.join(missing)}")


def exercise(binary, compiler, flags, emulator=()):
    """As one file and without forced inlining, it compiles in a fraction of the time."""
    sources = [path for path in sorted(CSRC.glob("*/*.cpp")) if path.parent.name != "python"]
    unit = binary.with_suffix(".cpp")
    unit.write_text("".join(f'#include "{path}"\n' for path in [*sources, HERE / "exercise.cpp"]))
    common = ["-std=c++20", "-ffp-contract=off", "-fno-strict-aliasing", "-pthread"]
    build = [compiler, *common, "-Dalways_inline=unused", *flags, f"-I{CSRC}", unit, "-o", binary]
    subprocess.run(build, check=True)
    lines = subprocess.check_output([*emulator, binary], text=True).splitlines()
    return {name: np.array(values, dtype=float) for name, *values in map(str.split, lines)}


@pytest.fixture(scope="module")
def portable(tmp_path_factory):
    results = exercise(tmp_path_factory.mktemp("portable") / "exercise", "g++", [])
    assert len(results) == 24
    return results


@pytest.mark.slow
@needs("g++", "aarch64-linux-gnu-g++", "qemu-aarch64")
def test_neon_agrees_with_the_portable_kernels_and_ignores_the_batch(tmp_path, portable):
    flags = ["-DSUREFOOT_NEON", "-march=armv8.2-a+dotprod", "-static"]
    emulator = ["qemu-aarch64", "-cpu", "neoverse-n1"]

    neon = exercise(tmp_path / "exercise", "aarch64-linux-gnu-g++", flags, emulator)

    assert neon.keys() == portable.keys()
    for name, expected in portable.items():
        np.testing.assert_allclose(neon[name], expected, atol=1e-3, err_msg=name)


@pytest.mark.slow
@needs("g++")
@pytest.mark.parametrize("flags", [[], ["-DSUREFOOT_AMX"]], ids=["avx512", "amx"])
def test_wide_sets_agree_with_the_portable_kernels_and_ignore_the_batch(tmp_path, portable, flags):
    emulation = ["-DSUREFOOT_AVX512", f"-I{HERE / 'emulated'}", "-w"]

    wide = exercise(tmp_path / "exercise", "g++", emulation + flags)

    assert wide.keys() == portable.keys()
    for name, expected in portable.items():
        # With bfloat16 weights or KV, these sets round the other side of a product too.
        np.testing.assert_allclose(
            wide[name], expected, atol=2e-2 if name.endswith(BF16) else 1e-3, err_msg=name
        )


@pytest.mark.slow
@needs("qemu-x86_64")
@pytest.mark.skipif(platform.machine() != "x86_64", reason="emulates older x86 CPUs")
@pytest.mark.parametrize(("cpu", "expected"), [("Haswell", "avx2"), ("Nehalem", "portable")])
def test_an_older_cpu_gets_kernels_that_it_can_run(cpu, expected):
    script = """if True:
        import numpy as np
        from surefoot.backends.cpu import isa
        best = isa.supported()[0]
        native = isa.kernels(best)
        machine, program, out = native.Machine(2), native.Program(), np.empty((9, 70), "f")
        weight, activation = np.ones((70, 50), "f").view("B"), native.Activation.none
        matrix = native.Matrix(machine, native.Format.float32, weight, None, activation, False)
        program.linear(np.ones((9, 50), "f"), matrix, None, out)
        program.run(machine, 9)
        print(best, out.mean())
    """
    command = ["qemu-x86_64", "-cpu", cpu, sys.executable, "-c", script]

    assert subprocess.check_output(command, text=True).split() == [expected, "50.0"]
