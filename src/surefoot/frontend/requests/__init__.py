"""A request into the engine's sequences, and their tokens back into outputs."""
