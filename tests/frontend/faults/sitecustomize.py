"""Breaks the engine's process on purpose. Python loads this when its folder is on PYTHONPATH.

Files in the folder that FAULTS names switch the faults on, also for a process started later.
"""

import os
import sys
import time
from pathlib import Path

POISON = [7, 7, 7, 7]  # A pass over these tokens kills the process.
HANG = [8, 8, 8, 8]  # The first pass over these never ends, though the process still answers.
SLOW = [9, 9, 9, 9]  # A pass over these is long, but its ops keep finishing.


def install(folder):
    from surefoot.engine.engine import Engine

    start = Engine.__init__

    def faulty_start(self, *arguments):
        if (folder / "die-loading").exists():
            os._exit(3)
        if (folder / "load-forever").exists():
            (folder / "loading").touch()
            time.sleep(600)
        while (folder / "hold-loading").exists():
            time.sleep(0.01)
        start(self, *arguments)
        launch = self._worker.target.launch

        def faulty_launch(step):
            starts = [list(span.tokens[:4]) for span in step.batch]
            if POISON in starts:
                os._exit(4)
            if HANG in starts and not (folder / "hung").exists():
                (folder / "hung").touch()
                time.sleep(600)
            for _ in range(20 if SLOW in starts else 0):
                launch(step)
                time.sleep(0.2)
            while (folder / "pause").exists():
                launch(step)
                time.sleep(0.01)
            launch(step)

        self._worker.target.launch = faulty_launch

    Engine.__init__ = faulty_start


if "surefoot.frontend.supervision.child" in sys.orig_argv:
    install(Path(os.environ["FAULTS"]))
