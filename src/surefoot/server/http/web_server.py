"""Uvicorn's server, with limits on connections, a timed drain, and an exit on a lost engine."""

import asyncio
import logging
import socket
import ssl
from types import FrameType

import uvicorn
from starlette.types import ASGIApp

from surefoot.frontend.supervision.supervised import SupervisedEngine
from surefoot.server.config import ServerConfig
from surefoot.server.http.connections import Connections

logger = logging.getLogger(__name__)

_FLUSH_SECONDS = 2  # For sending the errors of requests that the drain has cut short.


class WebServer(uvicorn.Server):
    def __init__(
        self,
        app: ASGIApp,
        engine: SupervisedEngine,
        config: ServerConfig,
        listener: socket.socket,
        max_connections: int,
        tls: ssl.SSLContext | None = None,
    ) -> None:
        super().__init__(
            uvicorn.Config(
                app,
                interface="asgi3",
                lifespan="off",
                ws="none",
                log_config=None,
                access_log=False,  # The application writes its own.
                server_header=False,
                timeout_keep_alive=config.keep_alive_timeout,
            )
        )
        logging.getLogger("uvicorn.error").setLevel(logging.ERROR)
        self.engine_lost = False
        self._engine = engine
        self._listener = listener
        self._connections = Connections(max_connections, self.config, self.server_state, tls)
        self._drain_seconds = config.shutdown_timeout
        self._signalled_twice = False

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup([])  # With no socket, since `Connections` does the accepting.
        loop = asyncio.get_running_loop()
        loop.add_reader(self._listener.fileno(), self._connections.accept, self._listener)

    async def on_tick(self, counter: int) -> bool:
        if self._engine.error and not self.should_exit:
            logger.error("Stopping: %s", self._engine.error)
            self.engine_lost = self.should_exit = True
        if counter % 10 == 0:  # Once a second. Uvicorn's own keep-alive timer gets to act first.
            self._connections.close_stalled(self.config.timeout_keep_alive + 1)
        return await super().on_tick(counter)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """The first signal starts the drain, and a second ends it. Neither is raised again."""
        self._signalled_twice = self.should_exit
        self.should_exit = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        if open_requests := self._engine.num_requests:
            logger.info("Stopping: %d requests get %g s.", open_requests, self._drain_seconds)
        loop = asyncio.get_running_loop()
        loop.remove_reader(self._listener.fileno())
        deadline = loop.time() + self._drain_seconds
        drained = asyncio.create_task(super().shutdown([self._listener]))
        while not (drained.done() or self._signalled_twice) and loop.time() < deadline:
            # A clean close of TLS waits for the client's answer, which an idle one never sends.
            self._connections.close_stalled(_FLUSH_SECONDS)
            await asyncio.wait([drained], timeout=0.1)
        await asyncio.to_thread(self._engine.shutdown)  # What is still open gets an error.
        await asyncio.wait([drained], timeout=_FLUSH_SECONDS)
        for connection in list(self._connections.open):  # Clients that do not read.
            connection.abort()
        await asyncio.wait([drained], timeout=_FLUSH_SECONDS)
