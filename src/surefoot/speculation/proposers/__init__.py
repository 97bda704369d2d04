"""The sources of draft tokens, one per file."""
