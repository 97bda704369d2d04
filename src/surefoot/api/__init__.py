"""The public Python interface: `LLM` and the async engine."""
