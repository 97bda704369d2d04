"""/metrics."""

from surefoot.core.batch import PAGE_SIZE
from tests.server.helpers import complete

# What the Grafana and Perses dashboards in vLLM 0.36's examples query, after `vllm:`.
DASHBOARD_SERIES = """e2e_request_latency_seconds_bucket e2e_request_latency_seconds_count
    e2e_request_latency_seconds_sum generation_tokens_total inter_token_latency_seconds_bucket
    inter_token_latency_seconds_count inter_token_latency_seconds_sum iteration_tokens_total_count
    kv_cache_usage_perc num_requests_running num_requests_waiting prompt_tokens_total
    request_decode_time_seconds_sum request_generation_tokens_bucket
    request_max_num_generation_tokens_sum request_prefill_time_seconds_sum
    request_prompt_tokens_bucket request_queue_time_seconds_sum request_success_total
    request_time_per_output_token_seconds_bucket request_time_per_output_token_seconds_count
    request_time_per_output_token_seconds_sum time_to_first_token_seconds_bucket
    time_to_first_token_seconds_count time_to_first_token_seconds_sum"""
IDLE = {"kv_cache_usage_perc", "num_requests_running", "num_requests_waiting"}
IDLE |= {"request_queue_time_seconds_sum"}  # An idle engine takes a request at once.


def test_metrics_count_what_usage_reports(server):
    names = {
        "vllm:prompt_tokens_total",
        "vllm:generation_tokens_total",
        "sglang:generation_tokens_total",
        "vllm:prefix_cache_hits_total",
        "vllm:request_success_total",
        "vllm:spec_decode_num_draft_tokens_total",
        "vllm:spec_decode_num_accepted_tokens_total",
        "vllm:spec_decode_num_accepted_tokens_per_pos_total",
        "vllm:time_to_first_token_seconds_count",
        "sglang:e2e_request_latency_seconds_count",
    }
    complete(server, [33] * 100)
    before = {name: server.metric(name) for name in names}
    usage = complete(server, [33] * 100, max_tokens=50)["usage"]

    drafts = usage["completion_tokens_details"]
    assert {name: server.metric(name) - before[name] for name in names} == {
        "vllm:prompt_tokens_total": 100,
        "vllm:generation_tokens_total": 50,
        "sglang:generation_tokens_total": 50,
        "vllm:prefix_cache_hits_total": usage["prompt_tokens_details"]["cached_tokens"],
        "vllm:request_success_total": 1,
        "vllm:spec_decode_num_draft_tokens_total": sum(drafts.values()),
        "vllm:spec_decode_num_accepted_tokens_total": drafts["accepted_prediction_tokens"],
        "vllm:spec_decode_num_accepted_tokens_per_pos_total": drafts["accepted_prediction_tokens"],
        "vllm:time_to_first_token_seconds_count": 1,
        "sglang:e2e_request_latency_seconds_count": 1,
    }
    histogram = "vllm:request_decode_time_seconds"
    assert server.metric(f"{histogram}_bucket", le="+Inf") == server.metric(f"{histogram}_count")
    assert 0 < server.metric("vllm:spec_decode_draft_acceptance_rate") < 1


def test_dashboards_of_both_engines_find_their_metrics(scripted):
    vllm = """num_requests_running num_requests_waiting num_requests_swapped kv_cache_usage_perc
        gpu_cache_usage_perc cache_config_info num_preemptions_total prefix_cache_queries_total
        spec_decode_num_drafts_total spec_decode_efficiency inter_token_latency_seconds_sum
        time_per_output_token_seconds_sum request_time_per_output_token_seconds_sum
        e2e_request_latency_seconds_sum request_queue_time_seconds_sum
        request_prefill_time_seconds_sum"""
    sglang = """num_running_reqs num_queue_reqs token_usage cache_hit_rate gen_throughput
        spec_accept_length prompt_tokens_total time_to_first_token_seconds_sum"""
    for prefix, names in (("vllm", vllm), ("sglang", sglang)):
        for name in names.split():
            assert scripted.metric(f"{prefix}:{name}", model_name="first", engine="0") >= 0
    assert scripted.metric("vllm:cache_config_info", block_size=str(PAGE_SIZE)) == 1


def test_each_series_of_vllms_dashboards_has_data(server):
    complete(server, max_tokens=100)
    model = server.model
    for name in DASHBOARD_SERIES.split():
        value = server.metric(f"vllm:{name}", model_name=model)
        assert value > 0 or name in IDLE, name


def test_http_requests_are_counted_by_route_and_not_by_what_a_client_makes_up(server):
    def counts():
        return [
            server.metric("http_requests_total", handler="/v1/completions", status="2xx"),
            server.metric("http_requests_total", handler="/v1/models/{id}", status="4xx"),
            server.metric("http_requests_total", handler="none", method="GET"),
            server.metric("http_request_duration_seconds_count", handler="/v1/completions"),
            server.metric("http_request_size_bytes_sum", handler="/v1/completions"),
        ]

    def ask():
        server.http.post("/v1/completions", content=b'{"prompt": "Hi"}')
        server.http.get("/v1/models/invented")
        server.http.get("/invented")
        return counts()

    before, after = ask(), ask()
    assert [new - old for old, new in zip(before, after, strict=True)] == [1, 1, 1, 1, 16]
    assert "invented" not in server.http.get("/metrics").text
