"""Tensor parallelism: rank 0 starts the other ranks, commands them and watches them."""
