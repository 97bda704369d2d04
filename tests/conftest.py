"""Tiny checkpoints that all tests share. Each is a `Path`; copy it before changing a file."""

import pytest

from tests import tiny


@pytest.fixture(scope="session")
def tiny_llama():
    return tiny.shared("llama")


@pytest.fixture(scope="session")
def tiny_draft(tiny_llama):
    return tiny.shared_draft(tiny_llama)


@pytest.fixture(scope="session")
def tiny_gpt2():
    return tiny.shared("gpt2")
