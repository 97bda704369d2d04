"""The engine's keywords: ours, and those of vLLM and SGLang, today's and 2024's.

The command line's flags are these keywords with dashes.
"""

from typing import Any, Literal, NamedTuple, get_args, get_origin, get_type_hints

from surefoot.core.config import EngineConfig

FIELDS: dict[str, Any] = get_type_hints(EngineConfig)

ALIASES = {
    "model_path": "model",
    "tokenizer_path": "tokenizer",
    "context_length": "max_model_len",
    "max_running_requests": "max_num_seqs",
    "max_num_queued_reqs": "max_queued_requests",
    "chunked_prefill_size": "max_num_batched_tokens",
    "random_seed": "seed",
    "sampling_defaults": "generation_config",
    "disable_cuda_graph": "enforce_eager",
    "disable_decode_cuda_graph": "enforce_eager",
    "disable_prefill_cuda_graph": "enforce_eager",
    "spec_model": "speculative_model",
    "spec_tokens": "num_speculative_tokens",
    "speculative_draft": "speculative_model",
    "speculative_draft_model": "speculative_model",
    "speculative_draft_model_path": "speculative_model",
    "speculative_draft_model_revision": "speculative_revision",
    "speculative_draft_model_quantization": "speculative_quantization",
    "speculative_model_quantization": "speculative_quantization",
    "speculative_num_steps": "num_speculative_tokens",
    "spec_method": "speculative_method",
    "speculative_algo": "speculative_method",
    "speculative_algorithm": "speculative_method",
    "tp": "tensor_parallel_size",
    "tp_size": "tensor_parallel_size",
    "pp_size": "pipeline_parallel_size",
    "dp_size": "data_parallel_size",
    "mem_fraction": "gpu_memory_utilization",
    "mem_fraction_static": "gpu_memory_utilization",
    "json_model_override_args": "hf_overrides",
    "worker_use_ray": "use_ray",
}

# Keywords that are not fields but set some. The type is that of the keyword's value.
DERIVED: dict[str, type] = {
    "speculative_config": dict,
    "speculative_method": str,
    "disable_radix_cache": bool,
    "num_gpu_blocks_override": int,
    "use_ray": bool,
    "rope_scaling": dict,
    "rope_theta": float,
    "hf_token": str,
    "async_scheduling": bool,
    "disable_overlap_schedule": bool,
}

# Other spellings of a field's values.
VALUES: dict[str, dict[Any, Any]] = {
    "dtype": {"half": "float16", "float": "float32", "bf16": "bfloat16", "fp16": "float16"},
    "device": {"gpu": "cuda"},
    "distributed_executor_backend": {"uni": "mp"},
    "load_format": {"safetensors": "auto", "pt": "auto"},
    "generation_config": {"model": "auto", "vllm": "none", "openai": "none"},
    "max_model_len": {-1: None, "-1": None, "auto": None},
    "max_num_batched_tokens": {-1: None, "-1": None},
}

SPECULATIVE_KEYS = {
    "method": "speculative_method",
    "model": "speculative_model",
    "revision": "speculative_revision",
    "quantization": "speculative_quantization",
    "max_model_len": "speculative_max_model_len",
    "policy": "speculative_policy",
    "num_speculative_tokens": "num_speculative_tokens",
    "draft_tensor_parallel_size": "speculative_draft_tensor_parallel_size",
    "prompt_lookup_max": "ngram_prompt_lookup_max",
    "prompt_lookup_min": "ngram_prompt_lookup_min",
    "disable_by_batch_size": "speculative_disable_by_batch_size",
    "num_speculative_tokens_per_batch_size": "speculative_disable_by_batch_size",
    "rejection_sample_method": "spec_decoding_acceptance_method",
    "draft_sample_method": "spec_decoding_acceptance_method",
    "acceptance_method": "spec_decoding_acceptance_method",
    "disable_logprobs": "disable_logprobs_during_spec_decoding",
}
LOOKUP_METHODS = ("ngram", "ngram_gpu", "suffix")
# Which of these a model is, its checkpoint says.
DRAFT_METHODS = ("draft_model", "standalone", "eagle", "eagle3", "mlp_speculator")
# What the peers call the formats that a checkpoint declares by itself.
STORED_FORMATS = (
    *("gptq", "gptq_marlin", "marlin", "awq", "auto_awq", "awq_marlin"),
    *("compressed-tensors", "fp8"),
)


class Ignored(NamedTuple):
    """A keyword that has no meaning here, whatever its value."""

    type: type
    reason: str


class Lacking(NamedTuple):
    """A keyword for a feature that is missing. Only the values that turn it off are accepted."""

    type: type
    feature: str
    off: tuple[Any, ...] = ()


def _ignored(reason: str, **keywords: type) -> dict[str, Ignored]:
    return {name: Ignored(kind, reason) for name, kind in keywords.items()}


IGNORED = {
    **_ignored("preempted sequences are computed again", swap_space=float, preemption_mode=str),
    **_ignored(
        "there is one kind of KV page",
        block_size=int,
        page_size=int,
        use_v2_block_manager=bool,
        num_lookahead_slots=int,
        prefix_caching_hash_algo=str,
    ),
    **_ignored(
        "prompts are always computed in chunks, sized by time",
        enable_chunked_prefill=bool,
        max_prefill_tokens=int,
        enable_mixed_chunk=bool,
    ),
    **_ignored(
        "there is one scheduler, and it always honours priorities",
        scheduling_policy=str,
        schedule_policy=str,
        schedule_conservativeness=float,
        num_scheduler_steps=int,
        disable_async_output_proc=bool,
    ),
    **_ignored(
        "the device's own kernels are always used",
        attention_backend=str,
        sampling_backend=str,
        disable_flashinfer=bool,
        max_seq_len_to_capture=int,
        cuda_graph_max_bs=int,
        compilation_config=str,
        enable_torch_compile=bool,
        disable_custom_all_reduce=bool,
    ),
    **_ignored("the engine always runs beside its front", engine_use_ray=bool),
    **_ignored(
        "ranks load at once, and choose their own links",
        enable_p2p_check=bool,
        max_parallel_loading_workers=int,
    ),
    **_ignored("code from a checkpoint is never run", trust_remote_code=bool, code_revision=str),
    **_ignored("prompts hold only text", limit_mm_per_prompt=str),
    **_ignored("an idle engine always sleeps", sleep_on_idle=bool),
    **_ignored("the server always splits reasoning from the answer", enable_reasoning=bool),
    **_ignored("there is one kind of tokenizer", tokenizer_mode=str),
    **_ignored("results never depend on the batch", enable_deterministic_inference=bool),
    **_ignored("prompts are never logged", disable_log_requests=bool, enable_log_requests=bool),
    **_ignored(
        "only the HTTP server uses it",
        stream_interval=int,
        served_model_name=str,
        reasoning_parser=str,
    ),
    **_ignored(
        "grammars always run on llguidance",
        guided_decoding_backend=str,
        grammar_backend=str,
    ),
    **_ignored(
        "lookup weighs matches of every length",
        ngram_prompt_lookup_max=int,
        ngram_prompt_lookup_min=int,
        speculative_ngram_max_trie_depth=int,
    ),
    **_ignored(
        "speculation adapts to the load by itself",
        speculative_disable_by_batch_size=int,
        speculative_adaptive=bool,
    ),
    **_ignored(
        "speculation never changes tokens or logprobs",
        spec_decoding_acceptance_method=str,
        speculative_accept_threshold_single=float,
        speculative_accept_threshold_acc=float,
        disable_logprobs_during_spec_decoding=bool,
    ),
}

LACKING = {
    "pipeline_parallel_size": Lacking(int, "pipeline parallelism", (1,)),
    "data_parallel_size": Lacking(int, "data parallelism", (1,)),
    "enable_expert_parallel": Lacking(bool, "expert parallelism", (False,)),
    "enable_lora": Lacking(bool, "LoRA adapters", (False,)),
    "max_loras": Lacking(int, "LoRA adapters", (1,)),
    "max_lora_rank": Lacking(int, "LoRA adapters", (16,)),
    "nnodes": Lacking(int, "joining machines without Ray", (1,)),
    "node_rank": Lacking(int, "joining machines without Ray", (0,)),
    "dist_init_addr": Lacking(str, "joining machines without Ray"),
    "ep_size": Lacking(int, "expert parallelism", (1,)),
    "enable_dp_attention": Lacking(bool, "data parallelism", (False,)),
    "disable_sliding_window": Lacking(bool, "turning a model's sliding window off", (False,)),
    "task": Lacking(str, "tasks other than generation", ("auto", "generate")),
    "runner": Lacking(str, "tasks other than generation", ("auto", "generate")),
    "model_impl": Lacking(str, "other libraries' model code", ("auto",)),
    "kv_cache_dtype": Lacking(str, "a KV precision other than the model's", ("auto",)),
    "cpu_offload_gb": Lacking(float, "offloading weights", (0,)),
    "skip_tokenizer_init": Lacking(bool, "running without a tokenizer", (False,)),
}


def _value_type(hint: Any) -> type:
    """The type of the values of `hint`, None aside."""
    if get_origin(hint) is Literal:
        return str
    if get_origin(hint) is dict:
        return dict
    return _value_type(get_args(hint)[0]) if get_args(hint) else hint


# Every keyword, with the type of its value. On the command line, those of type bool are switches.
KEYWORDS: dict[str, type] = {
    **{name: _value_type(hint) for name, hint in FIELDS.items()},
    **DERIVED,
    **{name: keyword.type for name, keyword in (IGNORED | LACKING).items()},
}
KEYWORDS |= {alias: KEYWORDS[name] for alias, name in ALIASES.items()}

# Numbers are at least 1, but for these.
MINIMUMS: dict[str, float] = {"seed": -(2**63), "max_logprobs": 0, "max_model_len": 2}
MINIMUMS |= {"num_speculative_tokens": 0, "gpu_memory_utilization": 0.01}
# And they are below 2**31, but for these.
MAXIMUMS = {"seed": 2**64 - 1, "kv_cache_memory_bytes": 2**63 - 1, "gpu_memory_utilization": 1}
MAXIMUMS |= {"threads": 1024, "speculative_num_draft_tokens": 1024, "tensor_parallel_size": 256}
MAXIMUMS |= {"steps_in_flight": 2}
