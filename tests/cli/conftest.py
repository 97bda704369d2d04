import pytest

from tests.servers import launch


@pytest.fixture(scope="session")
def server(tiny_llama):
    sampling = '{"temperature": 0, "max_new_tokens": 24}'
    flags = ["--api-key", "sesame", "--served-model-name", "<b>tiny</b>", "--threads", "1"]
    with launch(tiny_llama, *flags, "--override-generation-config", sampling) as server:
        yield server
