"""Chooses the build of the kernels that this CPU runs fastest."""

import functools
import importlib
import logging
import os
from collections.abc import Callable
from types import ModuleType

from surefoot.core.errors import ConfigError

log = logging.getLogger(__name__)


def supported() -> list[str]:
    """The instruction sets that this CPU runs, the fastest first."""
    return list(_native("_detect").supported())


def kernels(isa: str) -> ModuleType:
    if isa not in supported():
        raise ConfigError(
            f"This CPU cannot run the instruction set {isa!r}. Unset SUREFOOT_ISA, or choose one "
            f"of: {', '.join(supported())}."
        )
    return _native(f"_kernels_{isa}")


def choose(agrees_with_portable: Callable[[str], bool]) -> str:
    """The set that SUREFOOT_ISA names, or else the fastest whose kernels pass the check."""
    if wanted := os.environ.get("SUREFOOT_ISA"):
        return wanted.lower()
    *faster, portable = supported()
    for isa in faster:
        if agrees_with_portable(isa):
            return isa
        log.warning("The %s kernels disagree with the portable ones here, so they go unused.", isa)
    return portable


@functools.cache
def _native(name: str) -> ModuleType:
    try:
        return importlib.import_module(f"surefoot.backends.cpu.{name}")
    except ImportError as error:
        raise ConfigError(
            f"The CPU kernels cannot be loaded ({error}). Build them with `pip install .`."
        ) from error
