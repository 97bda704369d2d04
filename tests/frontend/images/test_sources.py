"""Where an image may come from. The only host is a server of this test's own, on loopback."""

import base64
import contextlib
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote, unquote

import pytest

from surefoot.core.config import EngineConfig
from surefoot.core.errors import ConfigError, InvalidRequest
from surefoot.frontend.images import sources

DATA = bytes(range(256))
BASE64 = base64.b64encode(DATA).decode()


def read(url, **allowed):
    return sources.Sources(EngineConfig(model="", **allowed)).read(url)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        target = self.path if self.path == "/loop" else unquote(self.path.partition("/to/")[2])
        self.send_response(302 if target else 404 if self.path == "/missing" else 200)
        self.send_header("Location", target)
        self.end_headers()
        with contextlib.suppress(OSError):
            self.wfile.write(DATA)
            while self.path in ("/endless", "/slow"):
                self.wfile.write(DATA * 256 if self.path == "/endless" else b".")
                time.sleep(0.01 * (self.path == "/slow"))

    def log_message(self, *arguments):
        pass


@pytest.fixture
def host(monkeypatch):
    """It is allowed as 127.0.0.1. As localhost, it stands for a host that is not."""
    monkeypatch.setenv("no_proxy", "*")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.asked, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def fetch(url):
    return read(url, allowed_media_domains=("127.0.0.1",))


@pytest.mark.parametrize(
    "url",
    [
        f"data:image/png;base64,{BASE64}",
        f"DATA:image/jpeg;charset=utf-8;BASE64,{BASE64.rstrip('=')}",
        f"data:;base64,{base64.encodebytes(DATA).decode()}",
        f"data:;base64,{base64.urlsafe_b64encode(DATA).decode()}",
        f"data:;base64,{quote(BASE64)}",
        f"data:image/png,{quote(DATA)}",
    ],
    ids=range(6),
)
def test_data_urls_need_no_permission(url):
    assert read(url) == DATA


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("data:;base64,A", "not valid base64"),
        ("data:;base64,é", "not valid base64"),
        ("data:;base64," + "AAAA" * 100, "over the limit"),
        (BASE64, "must start with"),
    ],
    ids=range(4),
)
def test_bad_urls_are_refused(url, cause, monkeypatch):
    monkeypatch.setattr(sources, "MAX_BYTES", 299)
    with pytest.raises(InvalidRequest, match=cause):
        read(url)


def test_only_allowed_hosts_are_asked_even_after_a_redirect(host):
    other = host.url.replace("127.0.0.1", "localhost") + "/secret"
    with pytest.raises(InvalidRequest, match="--allowed-media-domains"):
        read(f"{host.url}/secret")
    assert fetch(f"{host.url}/goat") == fetch(f"{host.url}/to/%2Fgoat") == DATA
    for url in (other, f"{host.url}/to/{quote(other)}", other.replace("//", "//127.0.0.1@")):
        with pytest.raises(InvalidRequest, match=r"'localhost'.*--allowed-media-domains"):
            fetch(url)
    assert "/secret" not in host.asked


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("/missing", "answered 404"),
        ("/loop", "redirects more than 5"),
        ("/endless", "over the limit of 20 MiB"),
        ("/slow", "could not be fetched within 0.2 s"),
        ("/\0", "could not be fetched"),
    ],
)
def test_a_fetch_that_goes_wrong_is_refused(host, path, cause, monkeypatch):
    if path == "/slow":
        monkeypatch.setattr(sources, "FETCH_SECONDS", 0.2)
    with pytest.raises(InvalidRequest, match=cause):
        fetch(host.url + path)


def test_only_files_under_the_allowed_folder_are_read(tmp_path, host):
    folder, secret = tmp_path / "media", tmp_path / "media-secret"
    folder.mkdir()
    for path in (secret, own := folder / "a goat.png"):
        path.write_bytes(DATA)
    (folder / "link").symlink_to(secret)
    allowed = {"allowed_local_media_path": str(folder)}
    assert read(own.as_uri(), **allowed) == read(str(own), **allowed) == DATA

    outside = [secret, folder / "link", folder / ".." / secret.name, tmp_path / "missing"]
    for url, given in [(own.as_uri(), {}), *((f"file://{path}", allowed) for path in outside)]:
        with pytest.raises(InvalidRequest, match="--allowed-local-media-path"):
            read(url, **given)
    for path in (folder, folder / "missing", folder / "\0"):
        with pytest.raises(InvalidRequest, match=r"no file|cannot be read"):
            read(str(path), **allowed)
    with pytest.raises(InvalidRequest):  # A web page cannot lead to a file.
        read(
            f"{host.url}/to/{quote(own.as_uri())}", allowed_media_domains=("127.0.0.1",), **allowed
        )


def test_a_permission_that_could_never_match_is_refused_at_start(tmp_path):
    with pytest.raises(ConfigError, match="without a scheme"):
        read("data:,", allowed_media_domains=("https://images.example",))
    with pytest.raises(ConfigError, match="not a folder"):
        read("data:,", allowed_local_media_path=str(tmp_path / "missing"))
