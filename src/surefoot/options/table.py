"""The options of the engine and of the server. Flags, YAML keys, keywords, `--help` and the tables
in the docs all come from here.

To add an option, give `EngineConfig` or `ServerConfig` a field, which holds its type and default,
and give it a row here. Then run `python scripts/option_docs.py`, and pin it in tests/surface.txt.
"""

from typing import Any

from surefoot.core.config import EngineConfig
from surefoot.options.option import Groups, Option, with_fields

# What vLLM and SGLang call the formats that a checkpoint declares by itself.
_STORED_FORMATS = (
    *("gptq", "auto_gptq", "gptq_marlin", "marlin", "awq", "auto_awq", "awq_marlin", "moe_wna16"),
    *("compressed-tensors", "w8a8_int8", "w8a8_fp8", "fp8", "mxfp8", "mxfp4", "gpt_oss_mxfp4"),
    *("modelopt", "modelopt_fp8", "modelopt_mxfp8", "modelopt_fp4", "modelopt_mixed"),
    *("petit_nvfp4", "gguf"),
)
_FORMAT_IS_STORED = (
    "a checkpoint's format is read from its files, and only int8 and int4 quantize float weights"
)
_DTYPES = {"half": "float16", "float": "float32", "bf16": "bfloat16", "fp16": "float16"}
_DTYPES |= {f"torch.{name}": name for name in ("bfloat16", "float16", "float32")}
_FP8 = ("fp8_e4m3", "fp8_e5m2", "fp8_inc", "fp8_ds_mla", "fp8_per_token_head")
_KV_DTYPES = dict.fromkeys(_FP8, "fp8") | {"int8_per_token_head": "int8", "auto": None}
_POOLING_TYPES = {name.upper(): name for name in ("cls", "last", "mean", "max", "all")}
_POOLING_TYPES |= {"STEP": "all"}
_POOLER_KEYS = dict.fromkeys(("pooling_type", "seq_pooling_type"), "pooling_type")
_POOLER_KEYS |= dict.fromkeys(
    ("use_activation", "activation", "normalize", "softmax"), "use_activation"
)
_POOLER_KEYS |= {"step_tag_id": "step_tag_id"}
_SPECULATIVE_KEYS = {
    "method": "speculative_method",
    "model": "speculative_model",
    "revision": "speculative_revision",
    "quantization": "speculative_quantization",
    "max_model_len": "speculative_max_model_len",
    "policy": "speculative_policy",
    "num_speculative_tokens": "num_speculative_tokens",
    "draft_tensor_parallel_size": "speculative_draft_tensor_parallel_size",
    # Each of the rest names an option that has no effect for the same reason.
    "prompt_lookup_max": "ngram_prompt_lookup_max",
    "prompt_lookup_min": "ngram_prompt_lookup_min",
    "disable_by_batch_size": "speculative_disable_by_batch_size",
    "num_speculative_tokens_per_batch_size": "speculative_disable_by_batch_size",
    "enable_adaptive_verification": "speculative_adaptive",
    "dspark_draft_topk": "speculative_adaptive",
    "rejection_sample_method": "spec_decoding_acceptance_method",
    "draft_sample_method": "spec_decoding_acceptance_method",
    "acceptance_method": "spec_decoding_acceptance_method",
    "disable_logprobs": "disable_logprobs_during_spec_decoding",
    "attention_backend": "attention_backend",
    "moe_backend": "moe_backend",
    "enforce_eager": "compilation_config",
}

# One row to an option reads better than one line to an argument.
# fmt: off
_MODEL = [
    Option("model", "MODEL", "A folder, or a name or page address on Hugging Face",
           also="model_path"),
    Option("tokenizer", "NAME", "Another tokenizer", unset="the model's", also="tokenizer_path"),
    Option("revision", "REV", "A branch, tag or commit on Hugging Face"),
    Option("tokenizer_revision", "REV", "The same for the tokenizer"),
    Option("download_dir", "DIR", "Where downloads are kept", unset="Hugging Face's cache"),
    Option("hf_token", "TOKEN", "The token for private and gated models; it sets HF_TOKEN",
           type=str | bool, secret=True, unset="HF_TOKEN, or the stored login"),
    Option("load_format", "FORMAT", "auto, or dummy to draw random weights",
           values={"safetensors": "auto", "pt": "auto", "gguf": "auto"},
           no_effect="the checkpoint's files say how they are read",
           no_effect_values=("fastsafetensors", "runai_streamer", "mistral", "hf")),
    Option("model_impl", "NAME", "Whose model code runs: surefoot, transformers, or auto, which "
           "takes transformers' for a family that is not built in", also="impl",
           values={"vllm": "surefoot", "sglang": "surefoot"}),
    Option("dtype", "TYPE", "bfloat16, float16 or float32", unset="the checkpoint's",
           values=_DTYPES),
    Option("quantization", "TYPE", "int8 or int4, to quantize float weights at load", also="-q",
           no_effect=_FORMAT_IS_STORED, no_effect_values=_STORED_FORMATS),
    Option("kv_cache_dtype", "TYPE", "fp8 or int8, for a KV of half the size",
           unset="the model's precision", values=_KV_DTYPES,
           no_effect="a KV of floats is kept in the model's precision",
           no_effect_values=("bfloat16", "bf16", "float16")),
    Option("max_model_len", "N", "Context length", unset="the model's", low=2,
           also="context_length", values={-1: None, "-1": None, "auto": None}),
    Option("hf_overrides", "JSON", "Entries that override those of config.json",
           also="json_model_override_args"),
    Option("rope_scaling", "JSON", "Overrides that one entry", type=dict),
    Option("rope_theta", "BASE", "Overrides that one entry", type=float, high=10**15),
    Option("chat_template", "FILE", "A Jinja template, or its text", unset="the tokenizer's"),
    Option("plain_special_tokens", "",
           "Text in messages and tool results that spells a special token stays plain text"),
]
_IMAGES = [
    Option("language_model_only", "", "Load no image encoder, and refuse images",
           switches={"enable_multimodal": (False, True)}),
    Option("limit_mm_per_prompt", "JSON", 'Most images in a prompt, as in {"image": 4}',
           unset="999", also="limit_mm_data_per_request"),
    Option("allowed_media_domains", "HOST...", "Fetch images from these hosts", unset="none",
           json_list=True),
    Option("allowed_local_media_path", "DIR", "Read images from files under this folder"),
    Option("mm_processor_kwargs", "JSON",
           'Settings of the image processor, such as {"max_pixels": 1000000}'),
    Option("mm_processor_cache_gb", "GIB", "Memory for images that have been decoded", low=0),
]
_POOLING = [
    Option("runner", "NAME", "generate, or pooling to embed, classify or score",
           unset="as the model's files say", switches={"is_embedding": ("pooling", None)}),
    Option("convert", "NAME", "embed or classify, to use a generator for that", unset="no change",
           values={"reward": "embed"}),
    Option("task", "NAME", "Both in one: generate, embed, classify, score or reward",
           values={"embedding": "embed", "auto": None}),
    Option("pooling_type", "NAME", "cls, last, mean, mean_sqrt_len, max, or all for every token",
           unset="the model's", values=_POOLING_TYPES),
    Option("use_activation", "", "Normalize embeddings, and turn logits into probabilities",
           unset="as the model's files say"),
    Option("step_tag_id", "ID", "Give rows only for this token", unset="the model's", low=0),
    Option("pooler_config", "JSON", "The last three, in vLLM's form", type=dict,
           also="override_pooler_config", keys=_POOLER_KEYS),
]
_DEVICE = [
    Option("device", "DEVICE", "cpu, cuda, or reference, which is plain torch and slow",
           unset="cuda if there is a GPU", values={"gpu": "cuda"}),
    Option("threads", "N", "Threads of the CPU's kernels", high=1024,
           unset="the physical cores that the process may use"),
    Option("isa", "NAME", "Their instruction set", unset="the best that the CPU has"),
    Option("enforce_eager", "", "Run op by op, instead of replaying a recorded pass",
           also="disable_cuda_graph disable_decode_cuda_graph disable_prefill_cuda_graph"),
    Option("steps_in_flight", "N", "1, or 2 to launch a step before the last one has ended",
           unset="by device", high=2,
           switches={"async_scheduling": (2, 1), "disable_overlap_schedule": (1, None)}),
    Option("tensor_parallel_size", "N", "Ranks that share the model", high=256,
           also="-tp tp tp_size"),
    Option("pipeline_parallel_size", "N", "Stages that each hold some of the layers", high=256,
           also="-pp pp_size"),
    Option("pipeline_layer_partition", "N,N", "How many layers each stage holds", nonempty=True,
           unset="balanced by their work"),
    Option("data_parallel_size", "N", "Replicas of the model, behind one address", high=256,
           also="-dp dp dp_size"),
    Option("distributed_executor_backend", "NAME",
           "Ranks and replicas are local processes (mp), or run on a Ray cluster (ray)",
           also="data_parallel_backend -dpb", values={"uni": "mp"},
           switches={"use_ray": ("ray", None), "worker_use_ray": ("ray", None)}),
]
_BATCHING = [
    Option("max_num_seqs", "N", "Sequences that run at once", unset="by device",
           also="max_running_requests"),
    Option("max_num_batched_tokens", "N", "Most tokens in one step", unset="by device",
           also="chunked_prefill_size", values={-1: None, "-1": None}),
    Option("max_queued_requests", "N", "Refuse requests when more than this many wait",
           also="max_num_queued_reqs"),
    Option("max_queued_sequences", "N", "The same, counting prompts times samples"),
    Option("max_total_tokens", "N", "Size of the KV pool", unset="from the free memory"),
    Option("kv_cache_memory_bytes", "N", "The same in bytes, such as 8G", high=2**63 - 1),
    Option("num_gpu_blocks_override", "N", "The same in blocks", type=int),
    Option("block_size", "N", "The tokens in such a block; it has no other effect", type=int,
           unset="32"),
    Option("gpu_memory_utilization", "SHARE", "How much of each GPU to fill", unset="0.9",
           low=0.01, high=1, also="mem_fraction_static mem_fraction"),
    Option("swa_full_tokens_ratio", "SHARE", "Size of the pool of the layers with a sliding "
           "window, relative to the KV pool", low=0.01, high=1),
    Option("max_mamba_cache_size", "N", "How many states of the recurrent layers to keep, for "
           "running sequences and cached prefixes", unset="from the free memory", low=2),
    Option("enable_prefix_caching", "", "Compute every prompt anew",
           switches={"disable_radix_cache": (False, None)}),
    Option("watchdog_timeout", "SECONDS", "Replace an engine that makes no progress for this long"),
    Option("weight_version", "NAME", "What replies call the weights, until an update",
           nonempty=True, unset="the revision, or default"),
    Option("disable_log_stats", "", "Log no periodic line of figures"),
]
_SAMPLING = [
    Option("seed", "N", "Makes requests without a seed repeatable", low=-(2**63), high=2**64 - 1,
           also="random_seed"),
    Option("generation_config", "SOURCE", "Sampling defaults: auto, none or a folder",
           also="sampling_defaults", values={"model": "auto", "vllm": "none", "openai": "none"}),
    Option("override_generation_config", "JSON", "Sampling defaults that override those"),
    Option("logprobs_mode", "MODE",
           "raw_logprobs, raw_logits, processed_logprobs or processed_logits"),
    Option("max_logprobs", "N", "Most top logprobs that a request may ask for; -1 is no limit",
           low=0, values={-1: 2**31 - 1, "-1": 2**31 - 1}),
]
_SPECULATION = [
    Option("speculative_model", "NAME", "A small model with the same tokenizer, or a draft head",
           also="spec_model speculative_draft_model_path speculative_draft_model "
                "speculative_draft"),
    Option("speculative_revision", "REV", "Its revision", also="speculative_draft_model_revision"),
    Option("speculative_quantization", "TYPE", "Its quantization: int8, int4, none or auto",
           also="speculative_model_quantization speculative_draft_model_quantization",
           no_effect=_FORMAT_IS_STORED, no_effect_values=_STORED_FORMATS),
    Option("speculative_max_model_len", "N", "Longer sequences go without the draft model"),
    Option("speculative_draft_tensor_parallel_size", "N",
           "1, or the model's tensor-parallel size to shard the draft model too"),
    Option("mtp", "", "Require the model's MTP head; --no-mtp leaves it unloaded",
           unset="used if there is one, and no other draft"),
    Option("self_draft", "",
           "Draft with an int4 copy of the model's weights; --no-self-draft saves its memory",
           unset="on a CPU, for a float model with no other draft, if memory allows"),
    Option("speculative_method", "NAME",
           "mtp is --mtp, and ngram is lookup alone. A draft's checkpoint says what it is",
           also="spec_method speculative_algorithm speculative_algo"),
    Option("num_speculative_tokens", "N", "Most tokens that a draft runs ahead", low=0,
           also="spec_tokens speculative_dspark_block_size"),
    Option("speculative_num_steps", "N", "The same, but without effect on dflash and dspark",
           type=int, low=0),
    Option("speculative_eagle_topk", "N", "Most branches at each node of a draft"),
    Option("speculative_num_draft_tokens", "N", "Most nodes in a draft, with its root", high=1024,
           also="speculative_dflash_block_size"),
    Option("speculative_policy", "POLICY", "adaptive, or fixed to always draft up to those limits"),
    Option("speculative_config", "JSON", "The same options, in vLLM's form", type=dict,
           also="-sc", keys=_SPECULATIVE_KEYS),
    Option("shared_lookup", "", "Also draft from other requests' text"),
    Option("lookup", "", "Do not draft from the request's own text"),
    Option("speculation", "", "Do not draft at all"),
]
_LORA = [
    Option("enable_lora", "", "Let requests choose LoRA adapters"),
    Option("max_cpu_loras", "N", "Most idle adapters that LoRARequests leave loaded"),
]
_LORA_MODULES = Option(
    "lora_modules", "NAME=PATH...", "Load these adapters at start; it implies --enable-lora",
    type=list[str | dict[str, Any]], also="lora_paths", values={"": None, False: None})

# The server's config lies in a higher layer, so the commands fill in these rows' types.
TEMPLATE_KWARGS = Option(
    "default_chat_template_kwargs", "JSON", "Variables for the chat template", verbatim=True)
REQUESTS = [
    Option("served_model_name", "NAME...", "The names that requests may use", unset="MODEL",
           field_name="served_model_names", nonempty=True),
    Option("tool_call_parser", "NAME", "The format of the model's tool calls", nonempty=True,
           unset="from its chat template"),
    Option("reasoning_parser", "NAME", "The format of its reasoning text", nonempty=True,
           unset="from its chat template"),
    Option("constrain_tool_calls", "",
           "With tool_choice auto, let a call that the model opens depart from the tools' schemas"),
    TEMPLATE_KWARGS,
    Option("return_tokens_as_token_ids", "", "Write tokens in logprobs as token_id:N"),
    Option("tiktoken_file", "FILE", "Decode token ids in /v1/embeddings with this vocabulary, as "
           "LangChain's client needs"),
    Option("max_body_bytes", "N", "The largest request", high=2**63 - 1),
]
HTTP = [
    Option("host", "ADDRESS", "0.0.0.0 serves other machines too", nonempty=True),
    Option("port", "N", "0 takes any free port", low=0, high=65535),
    Option("uds", "PATH", "Listen on this Unix socket instead", nonempty=True),
    Option("root_path", "PREFIX", "The path under which a proxy serves this server"),
    Option("api_key", "KEY...", "Require one of these", field_name="api_keys", nonempty=True,
           secret=True, unset="SUREFOOT_API_KEY, or VLLM_API_KEY"),
    Option("allow_runtime_lora_updating", "", "Let clients load and unload LoRA adapters",
           unset="VLLM_ALLOW_RUNTIME_LORA_UPDATING"),
    Option("admin_api_key", "KEY...", "Routes that change the model take only these",
           field_name="admin_api_keys", nonempty=True, secret=True, unset="the API keys"),
    Option("allowed_origins", "ORIGIN...", "Web origins that may call the server", json_list=True),
    Option("ssl_certfile", "FILE", "Serve HTTPS with this certificate", nonempty=True),
    Option("ssl_keyfile", "FILE", "Its private key", nonempty=True),
    Option("ssl_keyfile_password", "TEXT", "The key's password", secret=True),
    Option("ssl_ca_certs", "FILE", "The authorities that sign clients' certificates",
           nonempty=True),
    Option("ssl_cert_reqs", "N", "A client's certificate is 0 unused, 1 optional, 2 required",
           low=0, high=2),
    Option("ssl_ciphers", "LIST", "OpenSSL's cipher list, for TLS 1.2", nonempty=True),
    Option("stream_interval", "N", "Fewest tokens in a stream's chunk"),
    Option("incremental_streaming_output", "", "/generate streams deltas, not the text so far",
           also="stream_output"),
    Option("keep_alive_timeout", "SECONDS", "How long idle connections are kept"),
    Option("shutdown_timeout", "SECONDS", "How long requests may go on after SIGTERM", low=0,
           high=float("inf")),
    Option("access_log", "", "Log no line per request",
           switches={"disable_uvicorn_access_log": (False, None)}),
    Option("otlp_traces_endpoint", "URL", "Send OpenTelemetry spans here", nonempty=True,
           secret=True),
]
# fmt: on

ENGINE: Groups = {
    "Model": with_fields(EngineConfig, _MODEL),
    "Images": with_fields(EngineConfig, _IMAGES),
    "Pooling": with_fields(EngineConfig, _POOLING),
    "Device": with_fields(EngineConfig, _DEVICE),
    "Batching and cache": with_fields(EngineConfig, _BATCHING),
    "Sampling": with_fields(EngineConfig, _SAMPLING),
    "Speculation": with_fields(EngineConfig, _SPECULATION),
    "LoRA": [*with_fields(EngineConfig, _LORA), _LORA_MODULES],
}
