from tests.frontend.conftest import faults, llm, start

__all__ = ["faults", "llm", "start"]
