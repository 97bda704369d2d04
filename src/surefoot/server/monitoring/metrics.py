"""/metrics: the engine's totals under vLLM's names and SGLang's, and those of HTTP requests.

The engine's are read when scraped, so a token costs nothing here.
"""

from collections.abc import Iterator
from itertools import accumulate

import prometheus_client as prometheus
from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4
from prometheus_client.utils import floatToGoString
from starlette.responses import Response

from surefoot.frontend.requests.metrics import Family, families, gauge
from surefoot.frontend.requests.stats import SECONDS, Histogram, Stats
from surefoot.server.http.routes import Route
from surefoot.server.service import Service

# Further names of a metric: older vLLM's, and SGLang's.
_ALIASES = {
    "vllm:num_requests_running": ["sglang:num_running_reqs"],
    "vllm:num_requests_waiting": ["sglang:num_queue_reqs"],
    "vllm:kv_cache_usage_perc": ["vllm:gpu_cache_usage_perc", "sglang:token_usage"],
    "vllm:prefix_cache_queries": ["vllm:gpu_prefix_cache_queries"],
    "vllm:prefix_cache_hits": ["vllm:gpu_prefix_cache_hits"],
    "vllm:prompt_tokens": ["sglang:prompt_tokens"],
    "vllm:generation_tokens": ["sglang:generation_tokens"],
    "vllm:time_to_first_token_seconds": ["sglang:time_to_first_token_seconds"],
    "vllm:inter_token_latency_seconds": ["vllm:time_per_output_token_seconds"],
    "vllm:e2e_request_latency_seconds": ["sglang:e2e_request_latency_seconds"],
}

# Names and labels as in vLLM, which takes them from prometheus-fastapi-instrumentator.
_HTTP = prometheus.CollectorRegistry()
_REQUESTS = prometheus.Counter(
    "http_requests", "HTTP requests.", ["method", "status", "handler"], registry=_HTTP
)
_DURATION = prometheus.Histogram(
    "http_request_duration_seconds",
    "From a request's headers to the end of its reply.",
    ["method", "handler"],
    buckets=SECONDS,
    registry=_HTTP,
)
_SIZE = prometheus.Summary(
    "http_request_size_bytes", "Request bodies, decompressed.", ["handler"], registry=_HTTP
)
prometheus.ProcessCollector(registry=_HTTP)


def count_request(method: str, handler: str, status: int, seconds: float, size: int) -> None:
    """`handler` is a route's own path, or "none": what a client makes up must not add series."""
    _REQUESTS.labels(method, f"{status // 100}xx", handler).inc()
    _DURATION.labels(method, handler).observe(seconds)
    _SIZE.labels(handler).observe(size)


class _EngineCollector:
    def __init__(self, service: Service) -> None:
        self._service = service

    def collect(self) -> Iterator[prometheus.Metric]:
        service, metrics = self._service, dict[str, prometheus.Metric]()
        for replica, stats in enumerate(service.engine.replica_stats()):
            common = {"model_name": service.name, "engine": str(replica)}
            rate = service.throughputs[replica].at(stats.generation_tokens)
            for family in (*families(stats, service.engine.info), *_derived(stats, rate)):
                for name in (family.name, *_ALIASES.get(family.name, ())):
                    if name not in metrics:
                        metrics[name] = prometheus.Metric(name, family.description, family.kind)
                    for suffix, labels, value in _samples(family):
                        metrics[name].add_sample(name + suffix, common | labels, value)
        return iter(metrics.values())


def _derived(stats: Stats, rate: float) -> Iterator[Family]:
    """Gauges that only the dashboards of older vLLM and of SGLang ask for."""
    yield gauge("vllm:num_requests_swapped", "Always 0: nothing is swapped.", 0)
    yield gauge("vllm:cpu_cache_usage_perc", "Always 0: nothing is swapped.", 0)
    emitted, verified = stats.accepted_tokens + stats.drafts, stats.draft_tokens + stats.drafts
    ratios = {
        "vllm:spec_decode_draft_acceptance_rate": (
            "Accepted over verified draft tokens",
            stats.accepted_tokens / max(stats.draft_tokens, 1),
        ),
        "vllm:spec_decode_efficiency": (
            "Tokens that draft trees gave over those verified",
            emitted / max(verified, 1),
        ),
        "sglang:spec_accept_length": ("Tokens per draft tree", emitted / max(stats.drafts, 1)),
        "sglang:cache_hit_rate": (
            "Found over sought tokens",
            stats.cache_hits / max(stats.cache_queries, 1),
        ),
    }
    for name, (description, value) in ratios.items():
        yield gauge(name, f"{description}, since the start.", value)
    yield gauge("sglang:gen_throughput", "Tokens per second between recent scrapes.", rate)


def _samples(family: Family) -> Iterator[tuple[str, dict[str, str], float]]:
    """Each sample's suffix, labels and value."""
    for labels, value in family.series:
        if isinstance(value, Histogram):
            bounds = (*value.bounds, float("inf"))
            for bound, count in zip(bounds, accumulate(value.counts), strict=True):
                yield "_bucket", labels | {"le": floatToGoString(bound)}, count
            yield "_count", labels, sum(value.counts)
            yield "_sum", labels, value.sum
        else:
            yield "_total" if family.kind == "counter" else "", labels, value


async def scrape(service: Service) -> Response:
    """Metrics, in Prometheus's text format."""
    text = prometheus.generate_latest(_EngineCollector(service)) + prometheus.generate_latest(_HTTP)
    return Response(text, media_type=CONTENT_TYPE_PLAIN_0_0_4)


ROUTES = [Route(["GET"], ["/metrics"], scrape, public=True, polled=True)]
