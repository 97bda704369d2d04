"""The model families. Each is one file, written against the backend's ops."""

from surefoot.models.families import context_length, load_model
from surefoot.models.model import Model

__all__ = ["Model", "context_length", "load_model"]
