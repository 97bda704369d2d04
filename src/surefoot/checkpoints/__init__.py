"""Finds, reads, checks and unpacks checkpoints. Torch is imported only once weights are read."""

from surefoot.checkpoints.checkpoint import (
    Checkpoint,
    open_checkpoint,
    open_target,
    open_tokenizer_folder,
)

__all__ = ["Checkpoint", "open_checkpoint", "open_target", "open_tokenizer_folder"]
