"""The engine's totals as Prometheus text, under vLLM's names (today's and 2024's) and SGLang's.

They are read when scraped, so a token costs nothing here.
"""

from collections.abc import Iterator
from itertools import accumulate

from prometheus_client import Metric, generate_latest
from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4
from prometheus_client.utils import floatToGoString
from starlette.responses import Response

from surefoot.core.batch import PAGE_SIZE
from surefoot.frontend.requests.stats import BUCKETS, Histogram
from surefoot.server.http.routes import Route
from surefoot.server.service import Service

_HISTOGRAMS = {
    "time_to_first_token": "From a request's arrival to its first token.",
    "inter_token_latency": "Between the steps that give a request tokens.",
    "request_time_per_output_token": "A request's mean time per token after its first.",
    "e2e_request_latency": "From a request's arrival to its end.",
    "request_queue_time": "From a request's arrival to its first step.",
    "request_prefill_time": "From a request's first step to its first token.",
    "request_decode_time": "From a request's first token to its last.",
}
_FINISH_REASONS = ("stop", "length", "abort", "error")

# Further names of a metric: vLLM's of 2024, and SGLang's.
_ALIASES = {
    "vllm:num_requests_running": ["sglang:num_running_reqs"],
    "vllm:num_requests_waiting": ["sglang:num_queue_reqs"],
    "vllm:kv_cache_usage_perc": ["vllm:gpu_cache_usage_perc", "sglang:token_usage"],
    "vllm:prompt_tokens": ["sglang:prompt_tokens"],
    "vllm:generation_tokens": ["sglang:generation_tokens"],
    "vllm:time_to_first_token_seconds": ["sglang:time_to_first_token_seconds"],
    "vllm:inter_token_latency_seconds": ["vllm:time_per_output_token_seconds"],
    "vllm:e2e_request_latency_seconds": ["sglang:e2e_request_latency_seconds"],
}

_Sample = tuple[str, dict[str, str], float]  # The name's suffix, labels, and the value.
_Family = tuple[str, str, str, list[_Sample]]  # The name, its type, its help, and the samples.


class _Collector:
    def __init__(self, service: Service) -> None:
        self._service = service

    def collect(self) -> Iterator[Metric]:
        common = {"model_name": self._service.name, "engine": "0"}
        for first_name, kind, description, samples in _families(self._service):
            for name in (first_name, *_ALIASES.get(first_name, ())):
                metric = Metric(name, description, kind)
                for suffix, labels, value in samples:
                    metric.add_sample(name + suffix, common | labels, value)
                yield metric


def _families(service: Service) -> Iterator[_Family]:
    stats, info = service.engine.stats(), service.engine.info
    yield _gauge("vllm:num_requests_running", "Sequences that hold KV pages.", stats.running)
    yield _gauge("vllm:num_requests_waiting", "Sequences that wait for their turn.", stats.waiting)
    yield _gauge("vllm:num_requests_swapped", "Always 0: nothing is swapped.", 0)
    yield _gauge("vllm:kv_cache_usage_perc", "The share of the pool in use.", stats.pool_usage)
    pool = {
        "block_size": str(PAGE_SIZE),
        "num_gpu_blocks": str(info.pages),
        "enable_prefix_caching": str(info.config.enable_prefix_caching),
    }
    yield "vllm:cache_config_info", "gauge", "The shape of the KV pool.", [("", pool, 1)]

    yield _counter("vllm:prompt_tokens", "Prompt tokens read.", stats.prompt_tokens)
    yield _counter("vllm:generation_tokens", "Tokens generated.", stats.generation_tokens)
    yield _counter("vllm:num_preemptions", "Sequences that lost their pages.", stats.preemptions)
    yield _counter("vllm:prefix_cache_queries", "Tokens sought in the cache.", stats.cache_queries)
    yield _counter("vllm:prefix_cache_hits", "Tokens found in the cache.", stats.cache_hits)
    yield _counter("surefoot:engine_restarts", "Engines replaced.", stats.restarts)
    ended = [("_total", {"finished_reason": why}, stats.finished[why]) for why in _FINISH_REASONS]
    yield "vllm:request_success", "counter", "Sequences that have ended.", list(ended)

    spec = "vllm:spec_decode"
    yield _counter(f"{spec}_num_drafts", "Draft trees verified.", stats.drafts)
    yield _counter(f"{spec}_num_draft_tokens", "Draft tokens verified.", stats.draft_tokens)
    yield _counter(f"{spec}_num_accepted_tokens", "Draft tokens accepted.", stats.accepted_tokens)
    by_depth: list[_Sample] = [
        ("_total", {"position": str(position)}, count)
        for position, count in enumerate(stats.accepted_per_position or [0])
    ]
    yield f"{spec}_num_accepted_tokens_per_pos", "counter", "The same, by depth.", by_depth

    emitted = stats.accepted_tokens + stats.drafts
    for name, description, part, whole in (
        (
            f"{spec}_draft_acceptance_rate",
            "Accepted over verified draft tokens",
            stats.accepted_tokens,
            stats.draft_tokens,
        ),
        (
            f"{spec}_efficiency",
            "Tokens that trees gave over their rows",
            emitted,
            stats.draft_tokens + stats.drafts,
        ),
        ("sglang:spec_accept_length", "Tokens per verified tree", emitted, stats.drafts),
        (
            "sglang:cache_hit_rate",
            "Found over sought tokens",
            stats.cache_hits,
            stats.cache_queries,
        ),
    ):
        yield _gauge(name, f"{description}, since the start.", part / max(whole, 1))
    rate = service.throughput.at(stats.generation_tokens)
    yield _gauge("sglang:gen_throughput", "Tokens per second between recent scrapes.", rate)

    for name, description in _HISTOGRAMS.items():
        yield f"vllm:{name}_seconds", "histogram", description, _buckets(getattr(stats, name))


def _gauge(name: str, description: str, value: float) -> _Family:
    return name, "gauge", description, [("", {}, value)]


def _counter(name: str, description: str, value: float) -> _Family:
    return name, "counter", description, [("_total", {}, value)]


def _buckets(histogram: Histogram) -> list[_Sample]:
    bounds = (*BUCKETS, float("inf"))
    samples: list[_Sample] = [
        ("_bucket", {"le": floatToGoString(bound)}, count)
        for bound, count in zip(bounds, accumulate(histogram.counts), strict=True)
    ]
    return [*samples, ("_count", {}, sum(histogram.counts)), ("_sum", {}, histogram.sum)]


async def scrape(service: Service) -> Response:
    """Metrics, in Prometheus's text format."""
    return Response(generate_latest(_Collector(service)), media_type=CONTENT_TYPE_PLAIN_0_0_4)


ROUTES = [Route(["GET"], ["/metrics"], scrape, public=True)]
