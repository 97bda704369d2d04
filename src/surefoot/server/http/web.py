"""Uvicorn, taught to drain in time, to drop stalled clients and to stop with a lost engine."""

import asyncio
import logging
import socket
import time
from types import FrameType
from typing import Any

import uvicorn
from starlette.types import ASGIApp

from surefoot.frontend.supervision.supervised import SupervisedEngine
from surefoot.server.config import ServerConfig

logger = logging.getLogger(__name__)

_LAST_WORDS_SECONDS = 2  # For sending the errors of requests that the drain has cut short.


class WebServer(uvicorn.Server):
    def __init__(self, app: ASGIApp, engine: SupervisedEngine, config: ServerConfig) -> None:
        super().__init__(
            uvicorn.Config(
                app,
                lifespan="off",
                ws="none",
                log_config=None,
                access_log=False,
                server_header=False,
                timeout_keep_alive=config.keep_alive_timeout,
            )
        )
        logging.getLogger("uvicorn.error").setLevel(logging.WARNING)
        self.engine_lost = False
        self._engine = engine
        self._drain_seconds = config.shutdown_timeout
        self._impatient = False
        self._idle_since: dict[tuple[Any, Any], float] = {}  # By connection and its last request.

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        assert sockets
        host, port = sockets[0].getsockname()[:2]
        logger.info("Ready on http://%s:%d", f"[{host}]" if ":" in host else host, port)

    async def on_tick(self, counter: int) -> bool:
        if self._engine.error and not self.should_exit:
            logger.error("Stopping: %s", self._engine.error)
            self.engine_lost = self.should_exit = True
        if counter % 10 == 0:  # Once a second.
            self._close_stalled()
        return await super().on_tick(counter)

    def _close_stalled(self) -> None:
        """Uvicorn's own timer starts only after a reply, and the next byte stops it for good."""
        now, earlier, self._idle_since = time.monotonic(), self._idle_since, {}
        for connection in list(self.server_state.connections):
            request = getattr(connection, "cycle", None)
            if request is None or request.response_complete:
                key = connection, request
                self._idle_since[key] = since = earlier.get(key, now)
                if now - since > self.config.timeout_keep_alive:
                    connection.transport.close()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """The first signal starts the drain, and a second ends it. Neither is raised again."""
        self._impatient = self.should_exit
        self.should_exit = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        if open_requests := self._engine.num_requests:
            logger.info("Stopping: %d requests get %g s.", open_requests, self._drain_seconds)
        now = asyncio.get_running_loop().time
        deadline = now() + self._drain_seconds
        drained = asyncio.create_task(super().shutdown(sockets))
        while not (drained.done() or self._impatient) and now() < deadline:
            await asyncio.wait([drained], timeout=0.1)
        await asyncio.to_thread(self._engine.shutdown)  # What is still open gets an error.
        await asyncio.wait([drained], timeout=_LAST_WORDS_SECONDS)
        for connection in list(self.server_state.connections):  # Clients that do not read.
            connection.transport.abort()
        await asyncio.wait([drained], timeout=_LAST_WORDS_SECONDS)
