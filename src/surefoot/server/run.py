"""The server's process, from taking its port to its exit status."""

import gc
import logging
import socket
import time

from surefoot.core.batch import PAGE_SIZE
from surefoot.core.config import EngineConfig
from surefoot.core.messages import EngineInfo
from surefoot.frontend.parsers.formats import find_formats
from surefoot.frontend.supervision.supervised import SupervisedEngine
from surefoot.server.config import ServerConfig
from surefoot.server.http.listener import listen, reserve, root_path, tls_context
from surefoot.server.monitoring.tracing import Collector
from surefoot.server.pooling.client_ids import read_tiktoken

logger = logging.getLogger(__name__)

_PROBE_CONNECTIONS = 32  # Requests leave these free, so that a full server still answers probes.


def serve(engine_config: EngineConfig, server_config: ServerConfig) -> int:
    """Serve until a signal (0) or until the engine is lost for good (1).

    A fault at start-up raises `SurefootError`.
    """
    started = time.monotonic()
    # A bad option is refused now, rather than after the model has loaded.
    find_formats("", (), server_config.tool_call_parser, server_config.reasoning_parser)
    Collector.of(server_config)
    if server_config.tiktoken_file:
        read_tiktoken(server_config.tiktoken_file)
    tls = tls_context(server_config)
    with reserve(server_config) as listener, SupervisedEngine(engine_config) as engine:
        # Imported only now, so that the engine's process starts as early as it can.
        from surefoot.server.app import create_app
        from surefoot.server.http.connections import connection_limit
        from surefoot.server.http.web_server import WebServer

        connections = connection_limit()
        requests = max(connections - _PROBE_CONNECTIONS, connections // 2)
        app = create_app(engine, server_config, requests)
        server = WebServer(app, engine, server_config, listener, connections, tls)
        gc.freeze()  # Or each full collection would pause all streams to walk the libraries.
        # A step of many streams makes thousands of short-lived objects. At the default of 700,
        # collections would catch them alive, and promote them until a full collection is due.
        gc.set_threshold(50_000)
        listen(listener, server_config)
        _log_engine(engine.info, time.monotonic() - started)
        _log_address(listener, server_config, connections)
        server.run()
        return 1 if server.engine_lost else 0


def _log_engine(info: EngineInfo, seconds: float) -> None:
    config = info.config
    facts = [config.dtype, config.quantization, config.device, config.isa]
    facts += [config.kv_cache_dtype and f"{config.kv_cache_dtype} KV"]
    sizes = {
        "replicas": config.data_parallel_size,
        "stages": config.pipeline_parallel_size,
        "ranks": config.tensor_parallel_size,
    }
    facts += [" of ".join(f"{size} {name}" for name, size in sizes.items() if size > 1)]
    logger.info("Loaded %s in %.1f s (%s).", config.model, seconds, ", ".join(filter(None, facts)))

    drafter = "the MTP head" if config.mtp else config.speculative_model
    drafter = "the model itself in int4" if config.self_draft else drafter
    proposers = [drafter, "prompt lookup" if config.lookup else None]
    speculation = config.speculation and " and ".join(filter(None, proposers))
    if pooler := info.pooler:
        finish = pooler.finish if pooler.activate else "nothing"
        logger.info("Task: %s, with %s pooling and then %s.", pooler.kind, pooler.method, finish)
    else:
        logger.info("Speculation: %s.", speculation or "off")

    parts = ", ".join(f"{part} {_in_units(size)}" for part, size in info.memory.items())
    logger.info("Memory%s: %s.", " of rank 0" if config.ranks > 1 else "", parts)

    tokens, context = info.pages * PAGE_SIZE, info.context_limit
    logger.info(
        f"The KV cache holds {tokens:,} tokens: {tokens / context:,.1f} full contexts of "
        f"{context:,}. Up to {config.max_num_seqs} sequences run at once"
        f"{', in each replica' if config.data_parallel_size > 1 else ''}."
    )


def _log_address(listener: socket.socket, config: ServerConfig, connections: int) -> None:
    scheme = "https" if config.ssl_certfile else "http"
    if config.uds:
        address = f"the Unix socket {config.uds} ({scheme})"
    else:
        host, port = listener.getsockname()[:2]
        address = f"{scheme}://{f'[{host}]' if ':' in host else host}:{port}"
    logger.info(
        f"Ready on {address} with the API at {root_path(config)}/v1 and a chat page at "
        f"{root_path(config)}/, for up to {connections:,} connections, "
        f"{'with' if config.api_keys else 'without'} an API key."
    )


def _in_units(size: int) -> str:
    return f"{size / 2**30:.1f} GiB" if size >= 2**30 else f"{size / 2**20:.1f} MiB"
