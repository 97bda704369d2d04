"""The model families. Each is one file, written against the backend's ops."""

from surefoot.models.model import Model
from surefoot.models.registry import check_ranks, context_length, foreign_code, load_model, outline

__all__ = ["Model", "check_ranks", "context_length", "foreign_code", "load_model", "outline"]
