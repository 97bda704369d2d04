"""The option --thorough, and tiny checkpoints that all tests share. Copy one before changing it."""

import gc
import os

import pytest
import torch

from tests import tiny

# On tiny tensors, torch's threads only get in the way of each other and of the backend's.
torch.set_num_threads(1)
os.environ.pop("RAY_ADDRESS", None)  # Tests use only clusters that they start.
if os.environ.setdefault("TRITON_INTERPRET", "1") == "1":  # The GPU's make targets set it to 0.
    os.environ["CUDA_VISIBLE_DEVICES"] = ""


def pytest_addoption(parser):
    parser.addoption("--thorough", action="store_true", help="also run what is too slow for CI")


def pytest_configure(config):
    config.addinivalue_line("markers", "thorough: runs only with --thorough")
    config.addinivalue_line("markers", "slow: left out of `make test`, and run by `make test-slow`")


def pytest_collection_finish():
    gc.freeze()  # Or each full collection would walk torch, transformers and all the tests.


def pytest_runtest_setup(item):
    if item.get_closest_marker("thorough") and not item.config.getoption("--thorough"):
        pytest.skip("needs --thorough")


@pytest.fixture(scope="session")
def tiny_llama():
    return tiny.shared("llama")


@pytest.fixture(scope="session")
def tiny_draft(tiny_llama):
    return tiny.shared_draft(tiny_llama)


@pytest.fixture(scope="session")
def tiny_gpt2():
    return tiny.shared("gpt2")
