"""Splits generated text into reasoning, content and tool calls."""

from surefoot.frontend.parsers.events import (
    Arguments,
    CallStart,
    Content,
    Event,
    Reasoning,
    Reply,
    ToolCall,
)
from surefoot.frontend.parsers.parser import ReplyParser
from surefoot.frontend.parsers.plan import ReplyFormat, ReplyPlan, ToolChoice
from surefoot.frontend.parsers.tools import Tool

__all__ = [
    "Arguments",
    "CallStart",
    "Content",
    "Event",
    "Reasoning",
    "Reply",
    "ReplyFormat",
    "ReplyParser",
    "ReplyPlan",
    "Tool",
    "ToolCall",
    "ToolChoice",
]
