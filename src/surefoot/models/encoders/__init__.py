"""Image encoders, one file to a family, and the way of their results into a language model."""
