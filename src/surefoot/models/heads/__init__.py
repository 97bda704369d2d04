"""Draft heads: small models that guess ahead from the target's own states. One file per kind."""

from surefoot.models.heads.base import Head
from surefoot.models.heads.kinds import (
    borrows_kv,
    check_mtp,
    first_lender,
    is_head,
    load_head,
    load_mtp,
)
from surefoot.models.heads.mtp import announces_mtp

__all__ = [
    "Head",
    "announces_mtp",
    "borrows_kv",
    "check_mtp",
    "first_lender",
    "is_head",
    "load_head",
    "load_mtp",
]
