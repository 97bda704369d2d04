"""OpenTelemetry traces: one span for each prompt, with the name and attributes that vLLM gives it.

A span is written once its request has ended, from times that the engine keeps anyway.
"""

import os
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, version
from typing import Any, Self
from urllib.parse import urlsplit

from surefoot.core.errors import ConfigError
from surefoot.frontend.requests.state import RequestState
from surefoot.server.config import ServerConfig


@dataclass(frozen=True)
class Collector:
    """Where spans go. Every part is explicit, or an exporter would fall back on a default."""

    url: str
    protocol: str

    @classmethod
    def of(cls, config: ServerConfig) -> Self | None:
        """None if tracing is off."""
        if (endpoint := config.otlp_traces_endpoint) is None:
            return None
        protocol = (
            os.environ.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL")
            or os.environ.get("OTEL_EXPORTER_OTLP_PROTOCOL")
            or "grpc"
        )
        if protocol not in ("grpc", "http/protobuf"):
            raise ConfigError(f"The OTLP protocol must be grpc or http/protobuf, not {protocol!r}.")
        try:
            version("opentelemetry-sdk")
            version(f"opentelemetry-exporter-otlp-proto-{protocol.partition('/')[0]}")
        except PackageNotFoundError as error:
            cure = "Install Surefoot with its `otel` extra"
            raise ConfigError(f"--otlp-traces-endpoint needs {error.name}. {cure}.") from None
        return cls(_url(endpoint, protocol), protocol)


def _url(endpoint: str, protocol: str) -> str:
    schemes = ("http", "https", "grpc") if protocol == "grpc" else ("http", "https")
    try:
        url = urlsplit(endpoint if "://" in endpoint else f"http://{endpoint}")
        usable = url.scheme in schemes and url.hostname and (url.port or url.scheme == "https")
    except ValueError:
        usable = False
    if not usable:
        raise ConfigError(
            f"--otlp-traces-endpoint must be HOST:PORT, or a URL ({', '.join(schemes)}) with a "
            f"host and a port, since the OTLP protocol is {protocol}."
        )
    if protocol != "grpc" and not url.path.strip("/"):
        url = url._replace(path="/v1/traces")
    return url.geturl()


class Tracer:
    """Spans are sent from a thread, in batches, and dropped if the collector falls behind."""

    def __init__(self, collector: Collector, model_name: str) -> None:
        from opentelemetry.sdk.resources import OTELResourceDetector, Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor

        # OTEL_SERVICE_NAME and OTEL_RESOURCE_ATTRIBUTES come last, so they win.
        own = Resource.create({"service.name": "surefoot"})
        provider = TracerProvider(resource=own.merge(OTELResourceDetector().detect()))
        provider.add_span_processor(BatchSpanProcessor(_exporter(collector)))
        self._tracer = provider.get_tracer("surefoot")
        self._model_name = model_name

    def record(self, requests: Iterable[RequestState], headers: Mapping[str, str], id: str) -> None:
        """The spans join the trace that `headers` name. `id` is the HTTP request's."""
        from opentelemetry.trace import SpanKind, StatusCode
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        parent = TraceContextTextMapPropagator().extract(headers)
        common = {"gen_ai.response.model": self._model_name, "surefoot.request_id": id}
        for request in requests:
            began, ended = (
                request.metrics.arrival_time,
                request.metrics.finished_time or time.time(),
            )
            span = self._tracer.start_span(
                "llm_request",
                parent,
                SpanKind.SERVER,
                common | _attributes(request, ended),
                start_time=int(began * 1e9),
            )
            if request.error:  # Only its type, since its text may quote the prompt.
                span.set_status(StatusCode.ERROR, type(request.error).__name__)
            span.end(int(ended * 1e9))


def _exporter(collector: Collector) -> Any:
    if collector.protocol == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

        return over_grpc.OTLPSpanExporter(collector.url, insecure=collector.url[:6] != "https:")
    from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

    return over_http.OTLPSpanExporter(collector.url)


def _attributes(request: RequestState, ended: float) -> dict[str, Any]:
    params, times = request.params, request.metrics
    attributes = {
        "gen_ai.request.id": request.request_id,
        "gen_ai.request.n": params.n,
        "gen_ai.request.max_tokens": params.max_tokens,
        "gen_ai.request.temperature": params.temperature,
        "gen_ai.request.top_p": params.top_p,
        "gen_ai.usage.prompt_tokens": len(request.prompt_token_ids),
        "gen_ai.usage.completion_tokens": request.generated_tokens,
        "gen_ai.usage.cache_read.input_tokens": request.cached_tokens,
    }
    intervals = {
        "e2e": (times.arrival_time, ended),
        "time_in_queue": (times.arrival_time, times.first_scheduled_time),
        "time_to_first_token": (times.arrival_time, times.first_token_time),
        "time_in_model_prefill": (times.first_scheduled_time, times.first_token_time),
        "time_in_model_decode": (times.first_token_time, times.last_token_time),
        "time_in_model_inference": (times.first_scheduled_time, times.last_token_time),
    }
    for name, (start, end) in intervals.items():
        if start and end:  # An aborted request may never have got that far.
            attributes[f"gen_ai.latency.{name}"] = end - start
    return {name: value for name, value in attributes.items() if value is not None}
