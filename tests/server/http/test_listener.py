"""Ports, Unix sockets and TLS."""

import socket
import ssl
import tempfile
from pathlib import Path

import httpx
import pytest
import trustme
from cryptography.hazmat.primitives import serialization

from surefoot.core.errors import ConfigError
from surefoot.server.config import ServerConfig
from surefoot.server.http.listener import listen, reserve, tls_context
from tests.server.helpers import SHORT
from tests.servers import PATIENCE, launch, wait_until


@pytest.fixture
def uds():
    with tempfile.TemporaryDirectory() as folder:  # `tmp_path` can be too long for a socket.
        yield f"{folder}/socket"


@pytest.fixture
def authority(tmp_path, monkeypatch):
    """Its files are written to the working folder."""
    monkeypatch.chdir(tmp_path)
    authority = trustme.CA()
    issued = authority.issue_cert("localhost")
    authority.cert_pem.write_to_path("ca.pem")
    authority.private_key_pem.write_to_path("other.key")
    issued.cert_chain_pems[0].write_to_path("cert.pem")
    issued.private_key_pem.write_to_path("plain.key")
    locked = serialization.load_pem_private_key(issued.private_key_pem.bytes(), None).private_bytes(
        serialization.Encoding.PEM,
        serialization.PrivateFormat.PKCS8,
        serialization.BestAvailableEncryption(b"sesame"),
    )
    Path("locked.key").write_bytes(locked)
    return authority


def test_a_port_is_held_but_closed_while_the_model_loads():
    with reserve(ServerConfig(port=0)) as held:
        address = held.getsockname()
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(address)
        with pytest.raises(ConfigError, match="in use"), reserve(ServerConfig(port=address[1])):
            pass


def test_a_killed_servers_socket_is_replaced_but_not_a_live_ones(uds):
    config = ServerConfig(uds=uds)
    with socket.socket(socket.AF_UNIX) as killed:
        killed.bind(uds)
    with reserve(config) as listener:
        listen(listener, config)
        with pytest.raises(ConfigError, match=r"in use.*--uds"), reserve(config):
            pass
        assert Path(uds).is_socket()
    assert not Path(uds).exists()


def test_another_file_at_the_sockets_path_is_kept(uds):
    Path(uds).write_text("notes")
    with pytest.raises(ConfigError, match="--uds"), reserve(ServerConfig(uds=uds)):
        pass
    assert Path(uds).read_text() == "notes"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"ssl_certfile": None}, "--ssl-keyfile needs --ssl-certfile"),
        ({"ssl_certfile": "missing.pem"}, "--ssl-certfile: cannot read the file 'missing.pem'"),
        ({"ssl_keyfile": None}, "a certificate and its key"),
        ({"ssl_keyfile": "other.key"}, "a certificate and its key"),
        ({"ssl_keyfile": "locked.key"}, "encrypted. Pass --ssl-keyfile-password"),
        ({"ssl_keyfile": "locked.key", "ssl_keyfile_password": "no"}, "--ssl-keyfile-password"),
        ({"ssl_cert_reqs": 2}, "--ssl-cert-reqs needs --ssl-ca-certs"),
        ({"ssl_ca_certs": "plain.key"}, "--ssl-ca-certs must hold certificates"),
        ({"ssl_ciphers": "ROT13"}, "--ssl-ciphers must name"),
    ],
)
def test_a_bad_tls_option_is_named(authority, changes, message):
    good = {"ssl_certfile": "cert.pem", "ssl_keyfile": "plain.key"}
    with pytest.raises(ConfigError, match=message):
        tls_context(ServerConfig(**good | changes))


def test_pem_files_may_be_saved_by_windows(authority):
    for file in map(Path, ("cert.pem", "plain.key")):
        file.write_text(file.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert tls_context(ServerConfig(ssl_certfile="cert.pem", ssl_keyfile="plain.key"))


@pytest.mark.slow
def test_a_server_streams_over_mutual_tls_on_a_unix_socket(tiny_llama, authority, uds):
    flags = ["--uds", uds, "--ssl-certfile", "cert.pem", "--ssl-keyfile", "locked.key"]
    flags += ["--ssl-keyfile-password", "sesame", "--ssl-ca-certs", "ca.pem", "--ssl-cert-reqs", 2]

    def client(issuer=None, scheme="https"):
        context = ssl.create_default_context(cafile="ca.pem")
        if issuer:
            issuer.issue_cert("client").configure_cert(context)
        transport = httpx.HTTPTransport(verify=context, uds=uds)
        return httpx.Client(transport=transport, base_url=f"{scheme}://localhost", timeout=PATIENCE)

    with launch(tiny_llama, *flags, wait=False) as server, client(authority) as known:
        wait_until(lambda: server.ready() or "Ready on" in server.log(), "it is ready")
        for stranger in (client(), client(trustme.CA()), client(scheme="http")):
            with stranger, pytest.raises(httpx.TransportError):
                stranger.get("/health")
        reply = known.post("/v1/completions", json=SHORT["/v1/completions"] | {"stream": True})
        assert reply.text.endswith("data: [DONE]\n\n")
        assert "sesame" not in known.get("/server_info").text

        server.process.terminate()  # An idle TLS connection must not hold up the exit.
        assert server.process.wait(20) == 0
        assert uds in server.log() and "Traceback" not in server.log()
        assert not Path(uds).exists()
