import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

from tests.backends.cuda.support import case_id


def pytest_generate_tests(metafunc):
    if cases := getattr(metafunc.function, "cases", None):
        values = [pytest.param(*case.values(), id=case_id(case)) for case in cases]
        metafunc.parametrize(list(cases[0]), values)


def pytest_itemcollected(item):
    if "trees_preemption" in item.name:  # test_serving.py always runs it, through run.py.
        item.add_marker("thorough")


@pytest.fixture(scope="session", autouse=True)
def compiler(request, tmp_path_factory):
    """What compiles for test_targets.py: its process, log and extent. The first test starts it."""
    if not any(item.path.name == "test_targets.py" for item in request.session.items):
        yield None
        return
    extent = "all" if request.config.getoption("--thorough") else "some"
    command = [sys.executable, Path(__file__).with_name("compile_ahead.py"), extent]
    log, env = tmp_path_factory.mktemp("compiler") / "log", os.environ | {"TRITON_INTERPRET": "0"}
    with (
        log.open("w") as out,
        subprocess.Popen(command, env=env, stdout=out, stderr=out) as process,
    ):
        yield process, log, extent
        process.kill()
