"""OpenAI's /v1/responses."""

from surefoot.server.openai.responses.routes import ROUTES

__all__ = ["ROUTES"]
