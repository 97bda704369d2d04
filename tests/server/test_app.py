"""What applies to every route: keys, origins, request ids, the root path and the log."""

import asyncio
import re

import httpx
import pytest

from surefoot.server.app import ROUTES
from tests.server.helpers import SHORT, in_process
from tests.servers import wait_until

PUBLIC = {"/", "/metrics"}
PUBLIC |= {"/health", "/health/live", "/health_generate", "/ping", "/load"}


@pytest.fixture
def stranger(scripted):
    with httpx.Client(base_url=scripted.url, trust_env=False, timeout=None) as client:
        yield client


def test_the_key_guards_all_but_health_metrics_and_the_page(stranger):
    targets = [(m, path) for route in ROUTES for m in route.methods for path in route.paths]
    for method, path in [*targets, ("GET", "/health/%2e%2e/version")]:
        status = stranger.request(method, path).status_code
        assert status == (200 if path in PUBLIC or path.endswith((".js", ".css")) else 401), path


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Authorization": "Bearer sk-goat"}, 200),
        ({"Authorization": "bearer sk-spare"}, 200),
        ({"x-api-key": "sk-goat", "Authorization": "Bearer other"}, 200),
        ({"Authorization": "Bearer sk-goa"}, 401),
        ({"Authorization": "sk-goat"}, 401),
        ({"x-api-key": ""}, 401),
        ({"x-api-key": b"\xff"}, 401),
    ],
)
def test_any_key_opens_the_server_by_either_header(stranger, headers, status):
    assert stranger.get("/v1/models", headers=headers).status_code == status


def test_only_the_allowed_origins_may_call(stranger, server):
    def allowed(client, origin):
        headers = {"Origin": origin, "Access-Control-Request-Method": "POST"}
        response = client.options("/v1/completions", headers=headers)
        return response.headers.get("access-control-allow-origin") == origin

    assert allowed(stranger, "https://app.example")
    assert not allowed(stranger, "https://other.example")
    assert not allowed(server.http, "https://app.example")


@pytest.mark.parametrize(
    "site, status", [("cross-site", 403), ("same-site", 403), ("same-origin", 200), ("none", 200)]
)
def test_a_foreign_page_cannot_run_a_request_without_a_preflight(server, site, status):
    headers = {"Origin": "https://other.example", "Sec-Fetch-Site": site}
    assert server.http.post("/flush_cache", headers=headers).status_code == status
    assert server.http.get("/", headers=headers).status_code == 200  # A link to the chat page.


def test_an_allowed_page_can_run_a_request(stranger):
    headers = {
        "Origin": "https://app.example",
        "Sec-Fetch-Site": "cross-site",
        "x-api-key": "sk-goat",
    }
    assert stranger.get("/v1/models", headers=headers).status_code == 200


def test_the_page_may_load_nothing_from_elsewhere(stranger):
    response = stranger.get("/")
    assert response.headers["content-type"].startswith("text/html")
    assert response.headers["content-security-policy"].startswith("default-src 'none'")


def test_prompts_and_keys_stay_out_of_the_log(scripted):
    secret = "my private words"
    for path in SHORT:
        for bad in ({}, {"stream": secret}, {"model": secret}, {"regex": f"({secret}"}):
            messages = [{"role": "user", "content": secret}]
            texts = {"prompt": secret, "text": secret, "input": secret, "messages": messages}
            body = {name: texts.get(name, value) for name, value in SHORT[path].items()}
            scripted.http.post(path, json=body | bad, params={"key": "sk-goat"})

    assert "POST /v1/messages" in scripted.log()
    assert "private" not in scripted.log() and "sk-" not in scripted.log()


def test_a_public_route_is_public_with_a_slash_at_its_end(stranger):
    assert stranger.get("/health/").status_code == 200


def test_a_clients_text_cannot_pass_for_another_part_of_the_log(server):
    forged = 'x" 200 \t\x9b[31m'.encode("latin-1")
    headers = {b"X-Forwarded-For": forged, b"X-Request-Id": forged}
    id = server.http.get("/%0Aforged%22", headers=headers).headers["x-request-id"]
    line = wait_until(lambda: re.search(f".*id={id}", server.log()), "it is logged")[0]
    assert re.fullmatch(r"[0-9a-f]{32}", id)
    assert 'x%22%20200%20%09%C2%9B%5B31m "GET /%0Aforged%22" 404' in line


def test_replies_and_log_lines_carry_the_requests_id(server):
    body = SHORT["/v1/completions"]
    for number, (fields, status) in enumerate(
        [({}, 200), ({"stream": True}, 200), ({"n": 0}, 400)]
    ):
        headers = {"X-Request-Id": f"mine-{number}"}
        response = server.http.post("/v1/completions", json=body | fields, headers=headers)
        assert response.headers["x-request-id"] == f"mine-{number}"
        logged = re.compile(f'"POST /v1/completions" {status} .* id=mine-{number}')
        wait_until(lambda logged=logged: logged.search(server.log()), "it is logged")
    assert len({server.http.get("/version").headers["x-request-id"] for _ in range(3)}) == 3


@pytest.mark.slow
def test_the_root_path_may_or_may_not_be_stripped_by_the_proxy(engine):
    async def main():
        async with in_process(engine, root_path="llm/a/", api_keys=("key",)) as http:
            assert (await http.get("/llm/a")).headers["location"] == "/llm/a/"
            for prefix in ("", "/llm/a"):
                for path, status in [("/", 200), ("/health", 200), ("/v1/models", 401)]:
                    assert (await http.get(prefix + path)).status_code == status
                described = await http.get(f"{prefix}/openapi.json", headers={"x-api-key": "key"})
                assert described.json()["servers"] == [{"url": "/llm/a"}]

    asyncio.run(main())


def test_a_full_server_refuses_requests_but_answers_probes(engine):
    async def main():
        begun, release = asyncio.Event(), asyncio.Event()

        async def slow_body():
            begun.set()
            await release.wait()
            yield b'{"prompt": "Hello"}'

        async with in_process(engine, max_requests=1) as http:
            first = asyncio.create_task(http.post("/tokenize", content=slow_body()))
            await begun.wait()
            refused = await http.get("/v1/models")
            assert refused.status_code == 503 and "limit of 1 open requests" in refused.text
            assert (await http.get("/health/live")).status_code == 200
            release.set()
            assert (await first).status_code == (await http.get("/v1/models")).status_code == 200

    asyncio.run(main())
