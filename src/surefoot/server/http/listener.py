"""Where the server listens: its socket, its TLS and its path. Checked before the model loads."""

import errno
import os
import socket
import ssl
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from surefoot.core.errors import ConfigError
from surefoot.server.config import ServerConfig

_BACKLOG = 2048


@contextmanager
def reserve(config: ServerConfig) -> Iterator[socket.socket]:
    """Takes the address but does not listen: while the model loads, clients are refused at once."""
    with _explained(config):
        listener = _bind_path(config.uds) if config.uds else _bind_port(config.host, config.port)
    with listener:
        if not config.uds:
            yield listener
            return
        file = os.stat(config.uds)
        try:
            yield listener
        finally:
            with suppress(OSError):
                if os.path.samestat(file, os.stat(config.uds)):  # Or it is a later server's.
                    os.unlink(config.uds)


def listen(listener: socket.socket, config: ServerConfig) -> None:
    with _explained(config):
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # For the next server.
        listener.listen(_BACKLOG)
        listener.setblocking(False)


def root_path(config: ServerConfig) -> str:
    """With a slash before it and none after, or else empty."""
    return f"/{(config.root_path or '').strip('/')}".rstrip("/")


def _bind_port(host: str, port: int) -> socket.socket:
    addresses = socket.getaddrinfo(
        host or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE
    )
    family, kind, protocol, _, address = min(addresses)  # IPv4, if the name has both.
    with _closed_on_error(socket.socket(family, kind, protocol)) as listener:
        try:
            listener.bind(address)
        except OSError:
            # Reuse takes the port from an earlier server's closing connections. It is the second
            # choice, since it would let another server take the port too, until this one listens.
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind(address)
    return listener


def _bind_path(path: str) -> socket.socket:
    if Path(path).is_socket():  # A killed server leaves its file, on which nobody listens.
        with socket.socket(socket.AF_UNIX) as probe:
            probe.setblocking(False)
            if probe.connect_ex(path) == errno.ECONNREFUSED:
                os.unlink(path)
    with _closed_on_error(socket.socket(socket.AF_UNIX)) as listener:
        listener.bind(path)
    return listener


@contextmanager
def _closed_on_error(listener: socket.socket) -> Iterator[socket.socket]:
    try:
        yield listener
    except BaseException:
        listener.close()
        raise


@contextmanager
def _explained(config: ServerConfig) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, OverflowError) as error:
        host, port = config.host, config.port
        reason = getattr(error, "strerror", None) or error
        if config.uds:
            message = f"Cannot listen on {config.uds}: {reason}. Check --uds."
        elif getattr(error, "errno", None) == errno.EADDRINUSE:
            message = f"Port {port} on {host} is in use. Free it, or pass another --port."
        else:
            message = f"Cannot listen on {host}, port {port}: {reason}. Check --host and --port."
        raise ConfigError(message) from None


def tls_context(config: ServerConfig) -> ssl.SSLContext | None:
    """None if the server speaks plain HTTP."""
    if config.ssl_certfile is None:
        for name in ("keyfile", "keyfile_password", "ca_certs", "cert_reqs", "ciphers"):
            if getattr(config, f"ssl_{name}"):
                raise ConfigError(f"--ssl-{name.replace('_', '-')} needs --ssl-certfile.")
        return None
    if config.ssl_cert_reqs and not config.ssl_ca_certs:
        raise ConfigError("--ssl-cert-reqs needs --ssl-ca-certs, to check clients against.")

    def password() -> str:  # Without this, OpenSSL would wait for one on the terminal.
        if config.ssl_keyfile_password is None:
            raise ConfigError("The TLS key is encrypted. Pass --ssl-keyfile-password.")
        return config.ssl_keyfile_password

    for name in ("certfile", "keyfile", "ca_certs"):  # OpenSSL's errors do not name the file.
        path = getattr(config, f"ssl_{name}")
        if path is not None and not (os.path.isfile(path) and os.access(path, os.R_OK)):
            raise ConfigError(f"--ssl-{name.replace('_', '-')}: cannot read the file {path!r}.")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.verify_mode = ssl.VerifyMode(config.ssl_cert_reqs)
    with _needing(
        "--ssl-certfile and --ssl-keyfile must hold a certificate and its key as PEM, and "
        "--ssl-keyfile-password must be the key's, if it has one"
    ):
        context.load_cert_chain(config.ssl_certfile, config.ssl_keyfile, password)
    if config.ssl_ca_certs:
        with _needing("--ssl-ca-certs must hold certificates as PEM"):
            context.load_verify_locations(config.ssl_ca_certs)
    if config.ssl_ciphers:
        with _needing("--ssl-ciphers must name ciphers that OpenSSL has"):
            context.set_ciphers(config.ssl_ciphers)
    return context


@contextmanager
def _needing(requirement: str) -> Iterator[None]:
    try:
        yield
    except ssl.SSLError as error:
        raise ConfigError(f"{requirement}. OpenSSL says: {error}") from None
