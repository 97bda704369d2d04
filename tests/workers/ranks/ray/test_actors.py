"""Engines inside Ray's actors. Ray Serve and Ray Data need `pip install "ray[serve,data]"`."""

import os
import subprocess
import sys
from importlib.util import find_spec

import pytest

from tests.workers.ranks.ray.clusters import leftovers, loopback_cluster

pytestmark = [pytest.mark.slow, pytest.mark.thorough]


@pytest.mark.parametrize(
    ("script", "gpus", "package"),
    [("gpus", 4, "ray"), ("cpus", 0, "ray"), ("serve", 0, "fastapi"), ("data", 0, "pyarrow")],
)
def test_an_engine_uses_what_its_actor_holds(tmp_path, tiny_llama, script, gpus, package):
    if not find_spec(package):
        pytest.skip(f"needs ray[{script}]")
    with loopback_cluster(tmp_path, cpus=4, gpus=gpus) as (_, address):
        command = [sys.executable, "-m", "tests.workers.ranks.ray.in_actors", script, tiny_llama]
        subprocess.run(command, env=os.environ | {"RAY_ADDRESS": address}, check=True)
        assert leftovers(address) == []
    assert [path.name for path in tmp_path.glob("refused *")] == []
