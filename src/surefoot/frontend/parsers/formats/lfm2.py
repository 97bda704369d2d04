"""LFM2 and LFM2.5: `<|tool_call_start|>[f(a=1, b="x"), g()]<|tool_call_end|>`."""

from dataclasses import replace
from functools import partial

from surefoot.frontend.parsers.formats.pythonic import PYTHONIC, read_marked
from surefoot.frontend.text.fitting import LFM2_END, LFM2_START

LFM2 = replace(
    PYTHONIC,
    read=partial(read_marked, LFM2_START, LFM2_END),
    markers=(LFM2_START, LFM2_END),
    trigger=LFM2_START,
    unmarked="",
    closing=f"]{LFM2_END}",
)
