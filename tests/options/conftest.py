import pytest

from surefoot.options.unsupported import NO_EFFECT_VARIABLES


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch):
    for name in (
        "SUREFOOT_API_KEY",
        "VLLM_API_KEY",
        "VLLM_CPU_KVCACHE_SPACE",
        *NO_EFFECT_VARIABLES,
    ):
        monkeypatch.delenv(name, raising=False)
