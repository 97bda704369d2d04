"""Child processes that run one of our modules, and do not outlive their parent."""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from typing import IO

Child = subprocess.Popen[bytes]

# The watchdog's timeout is multiplied by this during loading, when an import may hold the GIL.
LOADING_PATIENCE = 10
_PR_SET_PDEATHSIG = 1


def spawn(module: str, fds: Sequence[int], cwd: str | None = None, **env: str) -> Child:
    """Runs `python -m MODULE PARENT_PID FD...`."""
    # Not multiprocessing, which would run the user's script again. The child finds the modules
    # that we do, and has its own process group, so that Ctrl-C reaches the front alone.
    path = [*os.environ.get("PYTHONPATH", "").split(os.pathsep), *map(os.path.abspath, sys.path)]
    env["PYTHONPATH"] = os.pathsep.join(dict.fromkeys(filter(None, path)))
    return subprocess.Popen(
        [sys.executable, "-P", "-m", module, *map(str, (os.getpid(), *fds))],
        stdin=subprocess.DEVNULL,
        pass_fds=fds,
        cwd=cwd,
        env=os.environ | env,
        process_group=0,
    )


def anonymous_file() -> IO[bytes]:
    """For a child to write, and its parent to read once it has died."""
    if sys.platform == "linux":  # Needs no writable folder, which a container may lack.
        return open(os.memfd_create("surefoot"), "r+b")
    return tempfile.TemporaryFile()


def contents(file: IO[bytes]) -> bytes:
    return os.pread(file.fileno(), os.fstat(file.fileno()).st_size, 0)


def cause_of_death(child: Child) -> str:
    """Describe why a child's socket has closed, as in "exited with status 1"."""
    with contextlib.suppress(subprocess.TimeoutExpired):
        child.wait(5)
    status = child.returncode
    if status is None:
        return "closed its connection"
    if status == -signal.SIGKILL:
        return "was killed (SIGKILL), perhaps for lack of memory"
    if status < 0:
        return f"was killed by signal {-status} ({signal.strsignal(-status)})"
    return f"exited with status {status}"


def ignore_shutdown_signals() -> None:
    # A service manager signals every process at once, but the front needs us while it drains.
    # SIGTTOU would stop a progress bar, since our process group is not the terminal's.
    for ignored in (signal.SIGINT, signal.SIGTERM, signal.SIGTTOU):
        signal.signal(ignored, signal.SIG_IGN)


def live_as_long_as(parent: int) -> None:
    """Have this process killed when its parent dies: on Linux, the thread that spawned it."""
    ignore_shutdown_signals()
    # A closed socket also shows that the parent has died, but a hung process would not notice.
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != parent:
        os._exit(0)
