import pytest

from tests import servers, tiny, tiny_vision
from tests.frontend.helpers import supervised
from tests.server import scripted as script


@pytest.fixture(scope="session")
def server(tiny_llama, tiny_draft):
    """A random model that speculates at every step."""
    flags = ["--speculative-model", tiny_draft, "--speculative-policy", "fixed"]
    flags += ["--num-speculative-tokens", 3, "--speculative-num-draft-tokens", 6]
    flags += ["--max-num-seqs", 8, "--max-num-batched-tokens", 64, "--threads", 1]
    with servers.launch(tiny_llama, *flags) as server:
        yield server
        assert "unexpected" not in server.log()


@pytest.fixture(scope="session")
def scripted(tmp_path_factory):
    """The scripted model, behind a key, with the options that `server` leaves at their defaults."""
    flags = ["--api-key", "sk-goat", "sk-spare", "--served-model-name", "first", "second"]
    flags += ["--reasoning-parser", "qwen3", "--no-speculation", "--threads", 1]
    flags += ["--incremental-streaming-output", "--stream-interval", 2]
    flags += ["--max-body-bytes", 100_000, "--allowed-origins", "https://app.example"]
    flags += ["--chat-template", script.TEMPLATE]
    flags += ["--default-chat-template-kwargs", '{"mood": "calm"}']
    with servers.launch(script.build(tmp_path_factory.mktemp("scripted")), *flags) as server:
        yield server
        assert "unexpected" not in server.log()


@pytest.fixture(scope="session")
def seeing():
    """A random model that takes images."""
    flags = ["--limit-mm-per-prompt.image", 20, "--no-speculation", "--threads", 1]
    with servers.launch(tiny_vision.shared("qwen3_vl"), *flags) as server:
        yield server
        assert "unexpected" not in server.log()


@pytest.fixture(scope="session")
def engine(tiny_llama):
    """For `in_process`."""
    with supervised(tiny_llama, threads=1, speculation=False) as engine:
        yield engine


@pytest.fixture(scope="session")
def tokenizer():
    return tiny.tokenizer()
