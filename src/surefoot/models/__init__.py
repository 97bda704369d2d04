"""The model families. Each is one file, written against the backend's ops."""

from surefoot.models.families import check_ranks, context_length, load_model
from surefoot.models.model import Model

__all__ = ["Model", "check_ranks", "context_length", "load_model"]
