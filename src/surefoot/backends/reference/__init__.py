"""The ops in plain torch, as the oracle for the other backends."""

from surefoot.backends.reference.backend import ReferenceBackend

__all__ = ["ReferenceBackend"]
