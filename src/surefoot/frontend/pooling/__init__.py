"""Embeddings, scores and classes: texts into requests, and the engine's vectors into outputs."""
