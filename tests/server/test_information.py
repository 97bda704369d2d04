"""The routes that only tell: models, tokens, metrics and the schema."""

import jsonschema

import surefoot
from surefoot.core.batch import PAGE_SIZE
from tests.server.helpers import SHORT, complete, post
from tests.server.scripted import TEMPLATE


def test_models_are_listed_under_each_name(scripted):
    models = scripted.openai().models.list().data
    assert [(model.id, model.max_model_len) for model in models] == [
        ("first", 512),
        ("second", 512),
    ]
    assert scripted.http.get("/version").json() == {"version": surefoot.__version__}


def test_tokens_are_the_tokenizers(server, tokenizer):
    text = "안녕하세요, café<|im_end|>" * 100  # More than the context holds.
    for prefix in ("", "/v1"):
        reply = post(server, f"{prefix}/tokenize", prompt=text, return_token_strs=True)
        assert reply["tokens"] == tokenizer.encode(text)
        assert reply["token_strs"] == tokenizer.tokenize(text)
        assert (reply["count"], reply["max_model_len"]) == (len(reply["tokens"]), 512)
        back = post(server, f"{prefix}/detokenize", tokens=reply["tokens"])
        assert back == {"prompt": text, "text": text}


def test_the_tokenizer_is_described_with_the_template_in_force(scripted, tokenizer):
    info = scripted.http.get("/tokenizer_info").json()
    assert (info["eos_token"], info["chat_template"]) == (tokenizer.eos_token, TEMPLATE)
    assert info["added_tokens_decoder"][str(tokenizer.eos_token_id)] == tokenizer.eos_token
    assert info["tokenizer_class"]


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


def test_the_schema_describes_the_bodies(server):
    document = server.http.get("/openapi.json").json()
    for path, body in SHORT.items():
        schema = document["paths"][path]["post"]["requestBody"]["content"]["application/json"]
        validator = jsonschema.Draft202012Validator(document | schema["schema"])
        assert validator.is_valid(body)
        assert not validator.is_valid(body | {"stream": "yes"})
