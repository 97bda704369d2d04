"""Spans, as an OTLP receiver on loopback gets them."""

import asyncio
import contextlib
import queue
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as messages
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as services

from surefoot.core.errors import ConfigError
from surefoot.server.config import ServerConfig
from surefoot.server.monitoring.tracing import Collector
from tests.server.helpers import SHORT, complete, in_process
from tests.servers import PATIENCE, launch

TRACE, PARENT = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"


@pytest.fixture(autouse=True)
def settings(monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "grpc")
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "10")
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@contextlib.contextmanager
def grpc_receiver(received):
    class Service(services.TraceServiceServicer):
        def Export(self, request, context):
            received.put(request)
            return messages.ExportTraceServiceResponse()

    server = grpc.server(ThreadPoolExecutor(1))
    services.add_TraceServiceServicer_to_server(Service(), server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        yield f"grpc://127.0.0.1:{port}"
    finally:
        server.stop(5).wait()


@contextlib.contextmanager
def http_receiver(received):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            assert self.path == "/v1/traces"
            body = self.rfile.read(int(self.headers["content-length"]))
            received.put(messages.ExportTraceServiceRequest.FromString(body))
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def attributes(owner):
    return {a.key: getattr(a.value, a.value.WhichOneof("value")) for a in owner.attributes}


def spans(received, count):
    found = []
    while len(found) < count:
        for group in received.get(timeout=PATIENCE).resource_spans:
            assert attributes(group.resource)["service.name"] == "surefoot"
            assert b"Hello" not in group.SerializeToString()
            found += [span for scope in group.scope_spans for span in scope.spans]
    return found


@pytest.mark.parametrize(
    ("protocol", "receiver"), [("grpc", grpc_receiver), ("http/protobuf", http_receiver)]
)
def test_each_prompt_gives_a_span_in_its_callers_trace(engine, monkeypatch, protocol, receiver):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", protocol)
    received = queue.Queue()

    async def ask(endpoint):
        async with in_process(engine, otlp_traces_endpoint=endpoint) as http:
            http.headers["traceparent"] = f"00-{TRACE}-{PARENT}-01"
            return [
                await http.post(
                    path, json=body | {"stream": stream}, headers={"x-request-id": path}
                )
                for stream in (False, True)
                for path, body in SHORT.items()
            ]

    with receiver(received) as endpoint:
        replies = asyncio.run(ask(endpoint))
        found = spans(received, len(replies))

    assert [attributes(span)["surefoot.request_id"] for span in found] == [*SHORT] * 2
    for span in found:
        assert (span.name, span.trace_id.hex(), span.parent_span_id.hex()) == (
            "llm_request",
            TRACE,
            PARENT,
        )
    span, reply = attributes(found[0]), replies[0].json()
    assert span["gen_ai.request.id"] == reply["id"]
    for name in ("prompt_tokens", "completion_tokens"):
        assert span[f"gen_ai.usage.{name}"] == reply["usage"][name]
    seconds = (found[0].end_time_unix_nano - found[0].start_time_unix_nano) / 1e9
    assert span["gen_ai.latency.e2e"] == pytest.approx(seconds, abs=1e-5)
    assert 0 < span["gen_ai.latency.time_to_first_token"] <= span["gen_ai.latency.e2e"]


@pytest.mark.slow
def test_the_last_spans_are_sent_when_the_server_stops(tiny_llama):
    received, never = queue.Queue(), {"OTEL_BSP_SCHEDULE_DELAY": "1000000"}
    with grpc_receiver(received) as endpoint:
        with launch(tiny_llama, "--otlp-traces-endpoint", endpoint, env=never) as server:
            complete(server, ["Hello", "Hi"])
            assert received.empty()
        assert len(spans(received, 2)) == 2


@pytest.mark.slow
def test_a_collector_that_is_down_holds_up_no_request(tiny_llama):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        endpoint = f"127.0.0.1:{closed.getsockname()[1]}"
        patience = {"OTEL_EXPORTER_OTLP_TRACES_TIMEOUT": "1"}
        with launch(tiny_llama, "--otlp-traces-endpoint", endpoint, env=patience) as server:
            assert all(complete(server)["choices"] for _ in range(3))
        assert server.process.returncode == 0


@pytest.mark.parametrize("endpoint", ["collector", ":4317", "ftp://a:1", "http://a:port", "[::1"])
def test_an_incomplete_endpoint_is_refused(endpoint):
    with pytest.raises(ConfigError, match="--otlp-traces-endpoint must be"):
        Collector.of(ServerConfig(otlp_traces_endpoint=endpoint))
