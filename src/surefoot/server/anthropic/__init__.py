"""Anthropic's /v1/messages."""

from surefoot.server.anthropic.routes import ROUTES

__all__ = ["ROUTES"]
