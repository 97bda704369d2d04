"""The ranks that share a model, and how they add and collect their parts."""

from surefoot.backends.ranks.group import Group, RankSpec
from surefoot.backends.ranks.rendezvous import Rendezvous, open_group

__all__ = ["Group", "RankSpec", "Rendezvous", "open_group"]
