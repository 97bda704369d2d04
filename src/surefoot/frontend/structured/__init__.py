"""Constraints on generated text, and their translation into llguidance's grammars."""

from surefoot.frontend.structured.builder import compile_grammar
from surefoot.frontend.structured.params import StructuredOutputsParams

__all__ = ["StructuredOutputsParams", "compile_grammar"]
