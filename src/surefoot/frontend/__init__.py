"""Turns requests into sequences and tokens back into text, and supervises the engine."""
