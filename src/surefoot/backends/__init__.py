"""The ops, and their implementations. A backend's module is imported only when it is chosen."""

from typing import TYPE_CHECKING

from surefoot.core.config import EngineConfig, Precision

if TYPE_CHECKING:
    from surefoot.backends.ops import Backend


def open_backend(config: EngineConfig, precision: Precision) -> "Backend":
    if config.device == "reference":
        from surefoot.backends.reference import ReferenceBackend

        return ReferenceBackend(precision)

    from surefoot.backends.cpu.start import open_cpu_backend

    return open_cpu_backend(config, precision)
