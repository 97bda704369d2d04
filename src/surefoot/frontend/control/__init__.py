"""Changes to a running engine, and the front's record of them, which outlives the engine."""
