"""The probes, and /load."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

from surefoot.server.monitoring import health
from tests.server.helpers import complete, in_process, paused
from tests.servers import wait_until


def test_callers_share_one_recent_probe(engine, monkeypatch):
    async def main():
        async with in_process(engine) as http:

            async def probes_for_a_crowd():
                before = engine.stats().prompt_tokens
                replies = await asyncio.gather(*(http.get("/health_generate") for _ in range(20)))
                assert {reply.status_code for reply in replies} == {200}
                return engine.stats().prompt_tokens - before

            monkeypatch.setattr(health, "PROBE_REUSE_SECONDS", 1000)
            assert [await probes_for_a_crowd(), await probes_for_a_crowd()] == [1, 0]
            monkeypatch.setattr(health, "PROBE_REUSE_SECONDS", 0)
            assert await probes_for_a_crowd() == 1

    asyncio.run(main())


def test_a_probe_that_gets_no_token_in_time_fails_and_is_not_kept(engine, monkeypatch):
    monkeypatch.setattr(health, "PROBE_REUSE_SECONDS", 0)

    async def main():
        async with in_process(engine) as http:
            with (
                monkeypatch.context() as patch,
                paused(SimpleNamespace(engine_pid=lambda: engine.pid)),
            ):
                patch.setattr(health, "PROBE_SECONDS", 0.01)
                late = await http.get("/health_generate")
            assert late.status_code == 503 and "no token" in late.text
            assert (await http.get("/health_generate")).status_code == 200

    asyncio.run(main())


def test_load_counts_unfinished_requests(server):
    def load():
        return server.http.get("/load").json()["server_load"]

    with ThreadPoolExecutor() as pool, paused(server):
        for _ in range(2):
            pool.submit(complete, server, n=3)
        wait_until(lambda: load() == 2, "both requests count")
    assert load() == 0
