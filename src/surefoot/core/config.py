"""The engine's config. options/table.py gives each field its flag, its help and its limits."""

from typing import Any, Literal

from msgspec import Struct

from surefoot.core.batch import PAGE_SIZE, pages_for
from surefoot.core.pooling import Method

Precision = Literal["bfloat16", "float16", "float32"]
Quantization = Literal["int8", "int4"]
KVFormat = Literal["fp8", "int8"]
ModelImpl = Literal["auto", "surefoot", "transformers"]
LogprobsMode = Literal["raw_logprobs", "raw_logits", "processed_logprobs", "processed_logits"]


class EngineConfig(Struct, frozen=True, kw_only=True):
    """What an engine is started with. `None` and "auto" leave the choice to the engine."""

    model: str
    tokenizer: str | None = None
    revision: str | None = None
    download_dir: str | None = None
    load_format: Literal["auto", "dummy"] = "auto"  # "dummy" draws random weights.
    model_impl: ModelImpl = "auto"  # "auto" takes transformers' code where no family fits.
    dtype: Precision | Literal["auto"] = "auto"  # "auto" keeps the checkpoint's.
    quantization: Quantization | None = None  # Applied at load to float weights.
    kv_cache_dtype: KVFormat | None = None  # None keeps the KV in `dtype`.
    hf_overrides: dict[str, Any] = {}  # Entries that replace those of the model's config.json.
    enable_lora: bool = False

    language_model_only: bool = False
    limit_mm_per_prompt: dict[str, Any] = {}  # Counts by kind. Only that of "image" matters.
    mm_processor_kwargs: dict[str, Any] = {}  # Replace entries of preprocessor_config.json.

    # With "auto", the model's files say whether it generates, embeds or classifies, and how.
    runner: Literal["auto", "generate", "pooling"] = "auto"
    convert: Literal["auto", "none", "embed", "classify"] = "auto"
    pooling_type: Method | None = None
    use_activation: bool | None = None
    step_tag_id: int | None = None

    device: Literal["auto", "cpu", "cuda", "reference"] = "auto"
    isa: str | None = None  # The CPU's instruction set. A restarted engine keeps the same one.
    threads: int | None = None
    enforce_eager: bool = False
    steps_in_flight: int | None = None  # 1, or 2 to launch a step before the last is collected.
    tensor_parallel_size: int = 1
    pipeline_parallel_size: int = 1
    pipeline_layer_partition: str | None = None  # Each stage's count of layers, as in "19,13".
    data_parallel_size: int = 1
    distributed_executor_backend: Literal["mp", "ray"] = "mp"

    max_model_len: int | None = None
    max_num_seqs: int = 0  # Zero leaves this and the next to the device.
    max_num_batched_tokens: int = 0
    max_total_tokens: int | None = None  # The KV pool's size,
    kv_cache_memory_bytes: int | None = None  # and the same in bytes. The smaller one counts.
    gpu_memory_utilization: float | None = None  # The share of each GPU that the engine may fill.
    swa_full_tokens_ratio: float = 0.5  # The pool of layers with a window, over that of the rest.
    max_mamba_cache_size: int | None = None  # Slots for the states of recurrent layers.
    enable_prefix_caching: bool = True

    seed: int | None = None
    logprobs_mode: LogprobsMode = "raw_logprobs"

    speculation: bool = True
    lookup: bool = True
    shared_lookup: bool = False
    mtp: bool | None = None  # None: if the model has an MTP head and no other draft is named.
    self_draft: bool | None = None  # None: if there is no other draft, and it should pay.
    speculative_model: str | None = None
    speculative_revision: str | None = None
    speculative_quantization: Quantization | Literal["auto", "none"] = "auto"
    speculative_max_model_len: int | None = None
    speculative_draft_tensor_parallel_size: int = 1  # 1, or `tensor_parallel_size`.
    speculative_policy: Literal["adaptive", "fixed"] = "adaptive"
    num_speculative_tokens: int | None = None  # Upper limit on a tree's depth,
    speculative_eagle_topk: int | None = None  # on its branching,
    speculative_num_draft_tokens: int | None = None  # and on its nodes, the root included.

    # Only the frontend reads the rest.
    tokenizer_revision: str | None = None
    chat_template: str | None = None  # A Jinja template, or the path of one.
    plain_special_tokens: bool = False  # A special token spelled in a message stays plain text.
    generation_config: str = "auto"  # The source of sampling defaults: "auto", "none" or a folder.
    override_generation_config: dict[str, Any] = {}
    lora_modules: dict[str, str] = {}  # The path of each adapter that is loaded at start, by name.
    max_cpu_loras: int = 16  # How many of the adapters that a `LoRARequest` brought stay loaded.
    allowed_media_domains: tuple[str, ...] = ()
    allowed_local_media_path: str | None = None
    mm_processor_cache_gb: float = 0.5
    max_logprobs: int = 20
    max_queued_requests: int | None = None  # Unfinished requests beyond `max_num_seqs`.
    max_queued_sequences: int = 65536  # All unfinished sequences.
    watchdog_timeout: float = 30.0  # Seconds that a busy engine may go without finishing an op.
    weight_version: str | None = None  # What replies call the first weights.
    disable_log_stats: bool = False

    @property
    def ranks(self) -> int:
        """Of one replica."""
        return self.tensor_parallel_size * self.pipeline_parallel_size

    @property
    def all_ranks(self) -> int:
        return self.ranks * self.data_parallel_size

    @property
    def max_running(self) -> int:
        """The most sequences that run at once, on all replicas."""
        return self.max_num_seqs * self.data_parallel_size


def max_draft_rows(config: EngineConfig) -> int:
    """The most draft rows in a step. They come on top of `max_num_batched_tokens`."""
    return max(256, config.speculative_num_draft_tokens or 0) if config.speculation else 0


def overlaps(config: EngineConfig) -> bool:
    """Whether a step takes the tokens of the step before from the device, by placeholders.

    In a pipeline, those are drawn on the last stage, and the first cannot have them in time.
    """
    return config.steps_in_flight == 2 and config.pipeline_parallel_size == 1


def max_steps_in_flight(config: EngineConfig) -> int:
    """Each pipeline stage after the first has room for one more."""
    return (config.steps_in_flight or 1) + config.pipeline_parallel_size - 1


def scratch_lanes(config: EngineConfig) -> list[range]:
    """The slots that draft rows write to. With one stage, the drafter and the target take turns in
    one lane. In a pipeline the drafter has the first, and each step in flight has one of the rest.
    """
    size = pages_for(max_draft_rows(config)) * PAGE_SIZE
    lanes = 1 + max_steps_in_flight(config) if config.pipeline_parallel_size > 1 else 1
    return [range(lane * size, (lane + 1) * size) for lane in range(lanes)]


def scratch_pages(config: EngineConfig) -> int:
    """Draft rows write to the first pages of every cache. The pool's pages follow these."""
    return scratch_lanes(config)[-1].stop // PAGE_SIZE


def scratch_slots(config: EngineConfig) -> range:
    return range(scratch_pages(config) * PAGE_SIZE)


def max_rows(config: EngineConfig) -> int:
    return config.max_num_batched_tokens + max_draft_rows(config)
