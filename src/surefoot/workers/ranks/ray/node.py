"""A Ray node that talks to nobody but its cluster.

`ray.init` and `ray start` always run the dashboard's process, even without a dashboard, and that
asks the clouds' metadata services where it is, even with usage reports off. No setting stops it.
"""

from typing import Any

from ray._private.node import Node
from ray._private.parameter import RayParams
from ray._private.resource_isolation_config import ResourceIsolationConfig

_OBJECT_STORE_BYTES = 80 << 20  # About the least that Ray takes. The ranks put nothing there.


class QuietNode(Node):
    """Its processes end with the thread that makes it. Without `head`, it is the head itself."""

    def __init__(self, host: str, cpus: int, folder: str, head: str | None = None) -> None:
        settings = RayParams(
            node_ip_address=host,
            gcs_address=head,
            num_cpus=cpus,
            resources={"TPU": 0},  # Where it finds one, Ray asks Google's metadata service.
            object_store_memory=_OBJECT_STORE_BYTES,
            temp_dir=folder,
            include_dashboard=False,
            include_log_monitor=False,  # type: ignore[arg-type]
            no_monitor=True,
            resource_isolation_config=ResourceIsolationConfig(),
        )
        super().__init__(settings, head=head is None, shutdown_at_exit=False)

    def start_api_server(self, **settings: Any) -> None:
        pass
