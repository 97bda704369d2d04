"""The engine's totals under the names of vLLM's metrics, for /metrics and `LLM.get_metrics`."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from surefoot.core.batch import PAGE_SIZE
from surefoot.core.messages import EngineInfo
from surefoot.frontend.requests.stats import Histogram, Stats

_FINISH_REASONS = ("stop", "length", "abort", "error")

# A metric is named after its field of `Stats`.
_SECONDS = {
    "time_to_first_token": "From a request's arrival to its first token.",
    "inter_token_latency": "Between the steps that give a request tokens.",
    "request_time_per_output_token": "A request's mean time per token after its first.",
    "e2e_request_latency": "From a request's arrival to its end.",
    "request_queue_time": "From a request's arrival to its first step.",
    "request_prefill_time": "From a request's first step to its first token.",
    "request_decode_time": "From a request's first token to its last.",
    "request_inference_time": "From a request's first step to its last token.",
}
_TOKENS = {
    "request_prompt_tokens": "The length of a request's prompt.",
    "request_generation_tokens": "The length of a request's output.",
    "request_max_num_generation_tokens": "The length of a prompt's longest output.",
    "iteration_tokens_total": "Prompt and output tokens that a step completed.",
}


class Family(NamedTuple):
    name: str  # A counter's has no `_total`.
    kind: Literal["gauge", "counter", "histogram"]
    description: str
    series: list[tuple[dict[str, str], float | Histogram]]  # Each one's labels and value.


def gauge(name: str, description: str, value: float) -> Family:
    return Family(name, "gauge", description, [({}, value)])


def _counter(name: str, description: str, value: float) -> Family:
    return Family(name, "counter", description, [({}, value)])


def families(stats: Stats, info: EngineInfo) -> Iterator[Family]:
    yield gauge("surefoot:engine_up", "1 while the engine takes requests.", stats.serving)
    yield gauge("vllm:num_requests_running", "Sequences that hold KV pages.", stats.running)
    yield gauge("vllm:num_requests_waiting", "Sequences that wait to be run.", stats.waiting)
    yield gauge("vllm:kv_cache_usage_perc", "The share of the KV cache in use.", stats.pool_usage)
    cache = {
        "block_size": str(PAGE_SIZE),
        "num_gpu_blocks": str(info.pages),
        "enable_prefix_caching": str(info.config.enable_prefix_caching),
    }
    yield Family("vllm:cache_config_info", "gauge", "The KV cache's shape.", [(cache, 1)])

    yield _counter("vllm:prompt_tokens", "Prompt tokens read.", stats.prompt_tokens)
    yield _counter("vllm:generation_tokens", "Tokens generated.", stats.generation_tokens)
    yield _counter("vllm:num_preemptions", "Sequences that lost their pages.", stats.preemptions)
    yield _counter("vllm:prefix_cache_queries", "Tokens sought in the cache.", stats.cache_queries)
    yield _counter("vllm:prefix_cache_hits", "Tokens found in the cache.", stats.cache_hits)
    yield _counter("surefoot:engine_restarts", "Engines replaced.", stats.restarts)
    yield Family(
        "vllm:request_success",
        "counter",
        "Sequences that have ended.",
        [({"finished_reason": reason}, stats.finished[reason]) for reason in _FINISH_REASONS],
    )

    spec = "vllm:spec_decode"
    yield _counter(f"{spec}_num_drafts", "Draft trees verified.", stats.drafts)
    yield _counter(f"{spec}_num_draft_tokens", "Draft tokens verified.", stats.draft_tokens)
    yield _counter(f"{spec}_num_accepted_tokens", "Draft tokens accepted.", stats.accepted_tokens)
    yield Family(
        f"{spec}_num_accepted_tokens_per_pos",
        "counter",
        "Draft tokens accepted, by their depth in the tree.",
        [
            ({"position": str(position)}, count)
            for position, count in enumerate(stats.accepted_per_position or [0])
        ],
    )

    for suffix, histograms in (("_seconds", _SECONDS), ("", _TOKENS)):
        for name, description in histograms.items():
            histogram = getattr(stats, name)
            yield Family(f"vllm:{name}{suffix}", "histogram", description, [({}, histogram)])
