"""Uvicorn, taught to drain within a time limit and to stop when the engine is lost."""

import asyncio
import logging
import socket
from types import FrameType

import uvicorn
from starlette.types import ASGIApp

from surefoot.frontend.async_engine import AsyncLLMEngine
from surefoot.server.config import ServerConfig

logger = logging.getLogger(__name__)

_LAST_WORDS_SECONDS = 2  # For sending the errors of requests that the drain has cut short.
_POLLED_PATHS = ("/health", "/health/live", "/metrics")


class WebServer(uvicorn.Server):
    def __init__(self, app: ASGIApp, engine: AsyncLLMEngine, config: ServerConfig) -> None:
        super().__init__(
            uvicorn.Config(
                app,
                lifespan="off",
                ws="none",
                log_config=None,
                access_log=config.access_log,
                server_header=False,
                timeout_keep_alive=config.keep_alive_seconds,
            )
        )
        logging.getLogger("uvicorn.error").setLevel(logging.WARNING)
        logging.getLogger("uvicorn.access").addFilter(_worth_logging)
        self.engine_lost = False
        self._engine = engine
        self._drain_seconds = config.drain_seconds
        self._impatient = False

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        assert sockets
        host, port = sockets[0].getsockname()[:2]
        logger.info("Ready on http://%s:%d", f"[{host}]" if ":" in host else host, port)

    async def on_tick(self, counter: int) -> bool:
        if self._engine.error and not self.should_exit:
            logger.error("Stopping: %s", self._engine.error)
            self.engine_lost = self.should_exit = True
        return await super().on_tick(counter)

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


def _worth_logging(record: logging.LogRecord) -> bool:
    """Drop the query, where a careless client may put its key, and probes that went well."""
    assert isinstance(record.args, tuple)
    client, method, target, version, status = record.args
    path = str(target).partition("?")[0]
    record.args = (client, method, path, version, status)
    return not (status == 200 and path in _POLLED_PATHS)
