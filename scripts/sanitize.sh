#!/usr/bin/env bash
# Runs the kernels' tests under AddressSanitizer and UBSan, on a build of their own. Needs GCC.
# `make sanitize` calls this with its environment on the PATH. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."

build=$PWD/build/sanitize
compiler=${CXX:-g++}
flags="-O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all -D_GLIBCXX_ASSERTIONS"

# Python has no sanitizer of its own, so the runtime is loaded first, and then the C++ library whose
# exceptions it must see. Python does not free everything at its exit, so leaks go unreported.
sanitized_python() {
  LD_PRELOAD="$($compiler -print-file-name=libasan.so) $($compiler -print-file-name=libstdc++.so)" \
    ASAN_OPTIONS=detect_leaks=0 UBSAN_OPTIONS=print_stacktrace=1 \
    PYTHONPATH=$PWD/tests/backends/cpu/sanitized SANITIZED_KERNELS=$build python "$@"
}

CXX=$compiler cmake -S csrc -B "$build" -G Ninja --log-level=WARNING -DCMAKE_CXX_FLAGS="$flags" \
  -DPython_EXECUTABLE="$(command -v python)" -Dnanobind_DIR="$(python -m nanobind --cmake_dir)"
cmake --build "$build" --target _detect
sets=$(sanitized_python -c 'from surefoot.backends.cpu import isa; print(*isa.supported())')
cmake --build "$build" --target $(printf '_kernels_%s ' $sets)

# A report ends the process, so pytest must not hold back what native code prints. The emulated
# tests are left out, since the sanitizer's runtime cannot start under qemu.
sanitized_python -m pytest --capture=sys -o testpaths=tests/backends/cpu \
  --ignore tests/backends/cpu/test_emulated.py "$@"
