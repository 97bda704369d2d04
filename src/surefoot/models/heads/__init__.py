"""Draft heads: small models that guess ahead from the target's own states. One file per kind."""

from surefoot.models.heads.base import Head
from surefoot.models.heads.kinds import is_head, load_head

__all__ = ["Head", "is_head", "load_head"]
