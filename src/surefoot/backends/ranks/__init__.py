"""The ranks that share a model, and how they add and collect their parts."""

from surefoot.backends.ranks.group import Group, Seat
from surefoot.backends.ranks.meeting import Meeting, open_group

__all__ = ["Group", "Meeting", "Seat", "open_group"]
