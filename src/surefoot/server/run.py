"""The server's process, from taking its port to its exit status."""

import errno
import gc
import socket

from surefoot.core.config import EngineConfig
from surefoot.core.errors import ConfigError
from surefoot.frontend.parsers.formats import find_thinking, find_tool_format
from surefoot.frontend.supervision.supervised import SupervisedEngine
from surefoot.server.config import ServerConfig


def serve(engine_config: EngineConfig, server_config: ServerConfig) -> int:
    """Serve until a signal (0) or until the engine is lost for good (1).

    A fault at start-up raises `SurefootError`.
    """
    # A misspelt parser is refused now, rather than after the model has loaded.
    find_tool_format(server_config.tool_call_parser, "", ())
    find_thinking(server_config.reasoning_parser, "")
    with (
        _reserve(server_config.host, server_config.port) as listener,
        SupervisedEngine(engine_config) as engine,
    ):
        # Imported only now, so that the engine's process starts as early as it can.
        from surefoot.server.app import create_app
        from surefoot.server.http.web import WebServer

        server = WebServer(create_app(engine, server_config), engine, server_config)
        gc.freeze()  # Or each full collection would pause all streams to walk the libraries.
        _listen(listener)
        server.run([listener])
        return 1 if server.engine_lost else 0


def _reserve(host: str, port: int) -> socket.socket:
    """Take the port but do not listen yet: while the model loads, clients are refused at once."""
    try:
        addresses = socket.getaddrinfo(
            host or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE
        )
        family, kind, protocol, _, address = min(addresses)  # IPv4, if the name has both.
        listener = socket.socket(family, kind, protocol)
    except (OSError, UnicodeError, OverflowError) as error:
        raise _cannot_listen(host, port, error) from None
    try:
        try:
            listener.bind(address)
        except OSError:
            # Reuse takes the port from an earlier server's closing connections. It is the second
            # choice, since it would let another server take the port too, until this one listens.
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind(address)
    except OSError as error:
        listener.close()
        raise _cannot_listen(host, port, error) from None
    return listener


def _listen(listener: socket.socket) -> None:
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # For the next server.
        listener.listen()
    except OSError as error:
        host, port = listener.getsockname()[:2]
        raise _cannot_listen(host, port, error) from None


def _cannot_listen(host: str, port: int, error: Exception) -> ConfigError:
    if isinstance(error, OSError) and error.errno == errno.EADDRINUSE:
        return ConfigError(f"Port {port} on {host} is in use. Free it, or pass another --port.")
    reason = getattr(error, "strerror", None) or error
    return ConfigError(f"Cannot listen on {host}, port {port}: {reason}. Check --host and --port.")
