"""Keys, origins, the page's headers and the log."""

import httpx
import pytest

from surefoot.server.app import ROUTES
from tests.server.helpers import SHORT

PUBLIC = {"/", "/page/page.js", "/page/page.css", "/metrics"}
PUBLIC |= {"/health", "/health/live", "/health_generate", "/ping", "/load"}


@pytest.fixture
def stranger(scripted):
    with httpx.Client(base_url=scripted.url, trust_env=False, timeout=None) as client:
        yield client


def test_the_key_guards_all_but_health_metrics_and_the_page(stranger):
    targets = [(m, path) for route in ROUTES for m in route.methods for path in route.paths]
    for method, path in [*targets, ("GET", "/health/%2e%2e/version")]:
        status = stranger.request(method, path).status_code
        assert status == (200 if path in PUBLIC else 401), path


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
