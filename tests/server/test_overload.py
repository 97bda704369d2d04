"""A front that has more work than it can do. `scripts/bench_front.py` times it."""

import asyncio
from unittest.mock import AsyncMock, Mock

import httpx
import pytest

from scripts import bench_front
from scripts.stand_in_engine import Script
from surefoot.server.app import create_app
from surefoot.server.config import ServerConfig
from tests.frontend.helpers import byte_level, engine_info


def test_a_probe_overtakes_a_burst_of_requests():
    engine = Mock(tokenizer=byte_level(), info=engine_info(), check_health=AsyncMock())
    transport, answered = httpx.ASGITransport(create_app(engine, ServerConfig())), []

    async def main():
        async with httpx.AsyncClient(transport=transport, base_url="http://test") as client:

            async def get(path):
                (await client.get(path)).raise_for_status()
                answered.append(path)

            await asyncio.gather(*map(get, ["/version"] * 100 + ["/health"]))

    asyncio.run(main())
    assert len(answered) == 101 and answered.index("/health") < 20


@pytest.mark.slow
def test_engines_that_outrun_the_front_get_larger_chunks_and_no_restart(tiny_llama):
    texts = bench_front.Texts(str(tiny_llama), reply_tokens=100)
    cases = [bench_front.CASES[name] for name in ("chat", "stop", "tools", "logprobs")]
    bodies = [texts.body(case) for case in cases]
    script = Script(0.001, texts.tokenizer.size, texts.replies)

    with bench_front.launch(str(tiny_llama), script, "--data-parallel-size", 2) as server:
        figures = bench_front.measure(server, bodies, streams=200, replies=200)

        assert figures["tokens/chunk"] > 2
        assert server.metric("vllm:request_success_total", finished_reason="length") >= 400
        assert server.metric("surefoot:engine_restarts_total") == 0
