"""HTTP plumbing that all protocols share: bodies, errors, guards and streaming."""
