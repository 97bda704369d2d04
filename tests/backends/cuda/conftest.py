import pytest

pytest.importorskip("triton")


def pytest_configure(config):
    config.addinivalue_line("markers", "exhaustive: left out of `make gpu`, run by `make test-gpu`")
