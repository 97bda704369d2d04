"""Breaks ranks on purpose. Python loads this when its folder is on PYTHONPATH.

Files in the folder that FAULTS names switch the faults on, also for a process started later.
"""

import os
import signal
import sys
import time
from pathlib import Path

POISON = [7, 7, 7, 7]  # A follower raises in a pass over these tokens.
HANG = [8, 8, 8, 8]  # Its first pass over these never ends, though its heart still beats.


def install(folder, follower):
    from surefoot.core.errors import CheckpointError
    from surefoot.workers import local
    from surefoot.workers.runner import LocalRunner

    load, launch = local.load_models, LocalRunner.launch

    def faulty_load(*arguments):
        if (folder / "killed-loading").exists() or (folder / "damaged-shard").exists():
            if not follower:
                time.sleep(600)
            if (folder / "killed-loading").exists():
                os.kill(os.getpid(), signal.SIGKILL)
            raise CheckpointError("Its shard is damaged.")
        return load(*arguments)

    def faulty_launch(self, step):
        starts = [list(span.tokens[:4]) for span in step.batch]
        if POISON in starts:
            raise IndexError("poisoned")
        if HANG in starts and not (folder / "hung").exists():
            (folder / "hung").touch()
            time.sleep(600)
        launch(self, step)

    local.load_models = faulty_load
    if (folder / "nccl").exists():
        import fake_nccl

        fake_nccl.install(folder, setattr)
    if follower:
        LocalRunner.launch = faulty_launch


if {"surefoot.frontend.supervision.child", "surefoot.workers.ranks.processes"} & set(sys.orig_argv):
    install(
        Path(os.environ["FAULTS"]), follower="surefoot.workers.ranks.processes" in sys.orig_argv
    )
