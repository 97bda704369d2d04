from pathlib import Path

import pytest


@pytest.fixture
def faults(tmp_path, monkeypatch):
    """Ranks started from now on load faults/sitecustomize.py. Gives the folder of switches."""
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent / "faults"))
    monkeypatch.setenv("FAULTS", str(tmp_path))
    return tmp_path
