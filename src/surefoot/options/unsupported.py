"""Options of vLLM and SGLang, today's and 2024's, that do nothing here.

Commas join the spellings of one option. `=X` follows one that takes a value, and `=...` one that
takes several; the others are switches.
"""

from typing import Any

from surefoot.options.option import Option

# These change no answer, so they are accepted with a log line that gives the reason.
_NO_EFFECT = {
    "preempted sequences are computed again": "swap_space=X preemption_mode=X",
    "there is one kind of KV page": """page_size=X num_lookahead_slots=X prefix_caching_hash_algo=X
        use_v2_block_manager disable_hybrid_kv_cache_manager disable_hybrid_swa_memory
        prefix_match_unit=X""",
    "recurrent states are counted, or fit the free memory": "mamba_full_memory_ratio=X",
    "an 8-bit KV needs no calibrated scales": "calculate_kv_scales quantization_param_path=X",
    "layers that share KV skip a prompt's rows where they can": "kv_sharing_fast_prefill",
    "prompts are always computed in chunks": """enable_chunked_prefill enable_mixed_chunk
        max_prefill_tokens=X long_prefill_token_threshold=X""",
    "there is one scheduler, and it always honours priorities": """scheduling_policy=X
        schedule_policy=X schedule_conservativeness=X num_scheduler_steps=X
        scheduler_recv_interval=X disable_async_output_proc""",
    "Surefoot always uses its own kernels": """attention_backend=X prefill_attention_backend=X
        decode_attention_backend=X speculative_draft_attention_backend=X nsa_prefill_backend=X
        nsa_decode_backend=X attention_config=X disable_cascade_attn sampling_backend=X
        linear_backend=X fp4_gemm_backend=X moe_backend=X moe_runner_backend=X kernel_config=X
        disable_shared_experts_fusion disable_flashinfer enable_flashinfer_autotune
        fp8_gemm_backend=X bf16_gemm_backend=X flashinfer_mxfp4_moe_precision=X
        flashinfer_mla_disable_ragged disable_chunked_prefix_cache gdn_prefill_backend=X
        mamba_prefill_backend=X linear_attn_backend=X linear_attn_prefill_backend=X
        linear_attn_decode_backend=X linear_attn_verify_backend=X use_replayssm
        replayssm_buffer_len=X""",
    "torch.compile is not used, and the engine sizes its own graphs": """compilation_config,-cc=X
        optimization_level,-O=X enable_torch_compile max_seq_len_to_capture=X cuda_graph_max_bs=X
        cuda_graph_bs=... max_cudagraph_capture_size=X cudagraph_capture_sizes=...""",
    "ranks always share a model by tensor parallelism": """enable_expert_parallel,-ep
        ep_size,ep,expert_parallel_size=X decode_context_parallel_size,-dcp=X dcp_comm_backend=X""",
    "a request goes to the replica that has its prefix, or the least load": "load_balance_method=X",
    "ranks choose their own links": """disable_custom_all_reduce enable_p2p_check enable_symm_mem
        enable_flashinfer_allreduce_fusion all2all_backend=X""",
    "there is one loader, which reads a checkpoint as its files say": """config_format=X
        tokenizer_mode=X model_loader_extra_config=X safetensors_load_strategy=X
        max_parallel_loading_workers=X""",
    "code from a checkpoint is never run": "trust_remote_code code_revision=X",
    "prompts hold no video or audio": "media_io_kwargs=X video_pruning_rate=X",
    "there is one way to cache, encode and chunk images": """mm_processor_cache_type=X
        mm_encoder_tp_mode=X mm_encoder_attn_backend=X mm_enable_dp_encoder
        disable_chunked_mm_input""",
    "recurrent states are always cached, exactly, in float32": """mamba_backend=X mamba_cache_mode=X
        mamba_scheduler_strategy=X mamba_ssm_cache_dtype,mamba_ssm_dtype=X mamba_ssu_algorithm=X
        enable_mamba_cache_stochastic_rounding mamba_cache_philox_rounds=X mamba_cache_dtype=X
        mamba_block_size=X mamba_radix_cache_strategy=X mamba_track_interval=X
        enable_mamba_shared_prefix_checkpoint""",
    "all loaded adapters, of any rank, can share a step": """max_loras,max_loras_per_batch=X
        max_lora_rank=X max_loaded_loras=X lora_eviction_policy=X enable_lora_overlap_loading""",
    "adapters run on Surefoot's kernels, in the model's dtype, on any linear layer": """lora_dtype=X
        lora_backend=X max_lora_chunk_size=X lora_target_modules=... fully_sharded_loras
        lora_extra_vocab_size=X""",
    "that is always on": """enable_auto_tool_choice enable_reasoning enable_prompt_tokens_details
        enable_cache_report enable_metrics enable_deterministic_inference sleep_on_idle""",
    "sleep and new weights need no preparation": """enable_sleep_mode enable_memory_saver
        enable_weights_cpu_backup weight_transfer_config=X""",
    "messages are fitted to the template": "chat_template_content_format=X",
    "prompts are never logged": """enable_log_requests disable_log_requests log_requests
        max_log_len=X""",
    "all logs have one level": "log_level_http=X",
    "figures are logged every 10 s": "decode_log_interval=X",
    "one process serves HTTP, and the engine runs in another beside it": """api_server_count=X
        tokenizer_worker_num=X disable_frontend_multiprocessing engine_use_ray""",
    "no documentation pages are served": "disable_fastapi_docs",
    "no warm-up request is sent": "skip_server_warmup",
    "grammars always run on llguidance": "guided_decoding_backend=X grammar_backend=X",
    "speculation tunes itself": """ngram_prompt_lookup_max=X ngram_prompt_lookup_min=X
        speculative_ngram_max_trie_depth=X speculative_disable_by_batch_size=X
        speculative_adaptive speculative_dspark_sps_table_path=X
        speculative_dspark_confidence_sts_path=X""",
    "speculation never changes tokens or logprobs": """spec_decoding_acceptance_method=X
        speculative_accept_threshold_single=X speculative_accept_threshold_acc=X
        disable_logprobs_during_spec_decoding""",
}

# These ask for a missing feature, so they are refused unless their value turns it off: a value
# that is false, zero or empty, or one that is written here in place of the X.
_MISSING = {
    "replicas that share their experts": "enable_dp_attention enable_dp_lm_head",
    "joining machines without Ray": """nnodes=1 node_rank=X dist_init_addr=X master_addr=X
        master_port=X headless data_parallel_size_local=1 data_parallel_address=X
        data_parallel_rpc_port=X data_parallel_start_rank=X data_parallel_rank=X
        data_parallel_hybrid_lb""",
    "moving the KV cache elsewhere": "kv_transfer_config=X",
    "offloading weights": "cpu_offload_gb=X",
    "embeddings as prompts": "enable_prompt_embeds",
    "diffusion models": "omni diffusion_config=X dllm_algorithm=X",
    "another MTP layer for each depth": "enable_multi_layer_eagle",
    "turning a model's sliding window off": "disable_sliding_window",
    "running without a tokenizer": "skip_tokenizer_init",
    "plugins": """middleware=X tool_parser_plugin,tool_call_parser_plugin=X logits_processors=...
        reasoning_parser_plugin=X additional_config=X""",
    "tools that the server runs": "tool_server=X",
    "other delimiters for reasoning text": "reasoning_config=X",
    "replies in another role": "response_role=assistant",
    "cutting prompts unasked": "allow_auto_truncate",
}


def _option(entry: str, **why: Any) -> Option:
    spellings, _, value = entry.partition("=")
    name, _, also = spellings.partition(",")
    kind = {"": bool, "...": list}.get(value, str)
    off = () if value in ("", "X", "...") else tuple(value.split(","))
    return Option(name, type=kind, also=also.replace(",", " "), off=off, **why)


NO_EFFECT = [_option(e, no_effect=why) for why, text in _NO_EFFECT.items() for e in text.split()]
MISSING = [_option(e, missing=what) for what, text in _MISSING.items() for e in text.split()]

NO_EFFECT_VARIABLES = {
    "VLLM_CPU_OMP_THREADS_BIND": "threads follow the process's affinity, or --threads",
    "VLLM_BATCH_INVARIANT": "results never depend on the batch",
}
