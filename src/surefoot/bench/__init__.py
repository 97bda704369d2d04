"""Measures OpenAI-compatible servers through HTTP, side by side. Imports no torch."""
