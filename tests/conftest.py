"""Tiny checkpoints that all tests share. Each is a `Path`; copy it before changing a file."""

import pytest
import torch

from tests import tiny

# On tiny tensors, torch's threads only get in the way of each other and of the backend's.
torch.set_num_threads(1)


@pytest.fixture(scope="session")
def tiny_llama():
    return tiny.shared("llama")


@pytest.fixture(scope="session")
def tiny_draft(tiny_llama):
    return tiny.shared_draft(tiny_llama)


@pytest.fixture(scope="session")
def tiny_gpt2():
    return tiny.shared("gpt2")
