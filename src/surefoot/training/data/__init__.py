"""The training data: the target's answers, with its hidden states."""
