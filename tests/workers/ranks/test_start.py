"""What is settled before and while ranks load."""

import socket
from random import Random

import pytest

from surefoot import LLM, ConfigError
from surefoot.core.config import EngineConfig
from surefoot.workers.ranks import leader
from surefoot.workers.ranks.messages import Hello
from surefoot.workers.sizing import MemoryProfile, cache_sizes
from tests import tiny
from tests.servers import free_port
from tests.workers.ranks.helpers import PAIR, RAY

CONFIG = EngineConfig(model="none", max_num_seqs=128)


@pytest.mark.parametrize("case", range(20))
def test_the_pool_is_the_largest_that_fits_every_machine(case):
    random = Random(case)
    profiles = [
        MemoryProfile(
            random.choice("abc"), random.randint(1, 9) << 20, 1 << 28, 1 << 40, free << 30
        )
        for free in random.choices(range(4, 20), k=random.randint(1, 8))
    ]

    def fits(pages):
        for place in {profile.device_id for profile in profiles}:
            there = [profile for profile in profiles if profile.device_id == place]
            spare = min(profile.free for profile in there) - sum(profile.step for profile in there)
            if pages * sum(profile.page for profile in there) > 0.7 * spare:
                return False
        return True

    pages = cache_sizes(CONFIG, profiles, context=1 << 20).pages
    assert fits(pages) and not fits(pages + 1)


def test_a_given_pool_must_fit_all_the_ranks_of_a_machine():
    config = EngineConfig(model="none", kv_cache_memory_bytes=600)
    apart = [MemoryProfile("a", 10, 0, 1000, 1000), MemoryProfile("b", 20, 0, 1000, 1000)]
    assert cache_sizes(config, apart, context=32).pages == 30
    with pytest.raises(ConfigError, match="Lower --kv-cache-memory-bytes"):
        cache_sizes(config, [apart[1], apart[1]], context=32)


def test_ranks_divide_only_the_cores_that_they_share():
    a, boxed, b = (Hello(m, frozenset(c)) for m, c in [("a", [0, 1]), ("a", [2]), ("b", [0, 1])])
    assert leader.core_shares([a, b, a, boxed, a]) == [(0, 3), (0, 1), (1, 3), (0, 1), (2, 3)]


def test_a_size_that_cannot_work_starts_no_rank(tiny_llama, monkeypatch):
    monkeypatch.delattr(leader, "ProcessExecutor")
    with pytest.raises(ConfigError, match=r"size 5.*from 1 to 4"):
        LLM(tiny_llama, tensor_parallel_size=5)
    draft = str(tiny.shared(num_attention_heads=2))
    sizes = {"tensor_parallel_size": 3, "speculative_draft_tensor_parallel_size": 3}
    with pytest.raises(ConfigError, match=r"size 3.*from 1 to 2"):
        LLM(tiny_llama, speculative_model=draft, **sizes)


@pytest.mark.parametrize(
    ("address", "message"),
    [
        ("ray://127.0.0.1:{port}", "must run on a node"),
        ("127.0.0.1", "must be HOST:PORT"),
        ("127.0.0.1:{port}", "No Ray cluster answers"),
    ],
)
def test_a_useless_ray_address_is_refused_at_once(tiny_llama, monkeypatch, address, message):
    monkeypatch.setenv("RAY_ADDRESS", address.format(port=free_port()))
    with pytest.raises(ConfigError, match=message):
        LLM(tiny_llama, **PAIR, **RAY)


def test_an_actor_follows_only_the_connection_that_has_the_key():
    from surefoot.workers.ranks.ray.actor import accept

    with socket.create_server(("127.0.0.1", 0)) as listener:
        mute, wrong, right = (socket.create_connection(listener.getsockname()) for _ in range(3))
        mute.close()
        wrong.sendall(b"kex")
        right.sendall(b"key, and more")
        with wrong, right, accept(listener, b"key") as connection:
            assert connection.recv(99) == b", and more"
            assert wrong.recv(1) == b""
