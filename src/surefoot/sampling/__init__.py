"""What each row may emit, and the verifier."""
