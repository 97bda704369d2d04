"""Starts a one-node Ray cluster that talks to nobody else."""

import os
import site
from pathlib import Path
from typing import Any

_OBJECT_STORE_BYTES = 80 << 20  # About the least that Ray takes. The ranks put nothing there.


def start_node(cpus: int, folder: str, **settings: Any) -> str:
    """Calls `ray.init` with `settings`, and returns the cluster's address.

    Ray's files go into `folder`, which also becomes `HOME` for this process and for the cluster's.
    Even with usage reports off, Ray asks the clouds' metadata services where it runs, unless its
    home holds the config that its cluster launcher would have left.
    """
    Path(folder, "ray_bootstrap_config.yaml").write_text("{}")
    os.environ.update(HOME=folder, RAY_TMPDIR=folder, PYTHONUSERBASE=site.getuserbase())
    import ray

    ray.init(
        "local",
        num_cpus=cpus,
        resources={"TPU": 0},  # Where it finds one, Ray asks Google's metadata service too.
        object_store_memory=_OBJECT_STORE_BYTES,
        include_dashboard=False,
        **settings,
    )
    return str(ray.get_runtime_context().gcs_address)
