"""Commands shaped like those in vLLM's recipes and SGLang's cookbook."""

import shlex

import pytest

from surefoot.cli import serve
from surefoot.cli.command import read_settings
from surefoot.core.config import EngineConfig
from surefoot.core.errors import ConfigError

YARN = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 8192}
YARN_JSON = str(YARN).replace("'", '"')


def read(line):
    return read_settings(serve.COMMAND, shlex.split(line)).engine


@pytest.mark.parametrize(
    ("line", "fields"),
    [
        (
            "m -tp 4 --enable-expert-parallel --language-model-only --enable-auto-tool-choice"
            " --tool-call-parser hermes --moe-backend triton --no-enable-flashinfer-autotune",
            {"tensor_parallel_size": 4, "language_model_only": True},
        ),
        (
            "m --mm-encoder-tp-mode data --mm-processor-cache-gb 0 --limit-mm-per-prompt.image 0"
            """ --media-io-kwargs '{"video": {"fps": 3}}' --async-scheduling""",
            {"steps_in_flight": 2, "mm_processor_cache_gb": 0, "limit_mm_per_prompt": {"image": 0}},
        ),
        (
            f"m --rope-scaling '{YARN_JSON}' --max-model-len 16K",
            {"hf_overrides": {"rope_scaling": YARN}, "max_model_len": 16384},
        ),
        (
            f"""m --hf-overrides '{{"rope_parameters": {YARN_JSON}}}' --max-model-len auto""",
            {"hf_overrides": {"rope_parameters": YARN}},
        ),
        (
            """m -O3 --compilation-config '{"cudagraph_mode": "PIECEWISE"}' -cc.mode=3"""
            " --attention-config.backend FLASH_ATTN --cudagraph-capture-sizes 1 2 4 --seed 5",
            {"seed": 5},
        ),
        ("m --tokenizer_mode mistral --config_format mistral --load_format mistral", {}),
        ("m --quantization modelopt --load-format fastsafetensors --kv-cache-dtype bfloat16", {}),
        ("m --kv-cache-dtype fp8_e4m3", {"kv_cache_dtype": "fp8"}),
        ("--model-path m --kv-cache-dtype fp8_e5m2", {"kv_cache_dtype": "fp8"}),
        ("m --kv-cache-dtype int8_per_token_head", {"kv_cache_dtype": "int8"}),
        (
            """m --speculative-config '{"method": "eagle3", "model": "d","""
            """ "num_speculative_tokens": 2, "attention_backend": "FLASH_ATTN"}'""",
            {"speculative_model": "d", "num_speculative_tokens": 2},
        ),
        (
            "m -sc.method mtp -sc.num_speculative_tokens 1",
            {"mtp": True, "num_speculative_tokens": 1},
        ),
        ("""m --speculative-config '{"method": "qwen3_next_mtp"}'""", {"mtp": True}),
        ("""m --speculative-config '{"method": "deepseek_mtp", "model": "m"}'""", {"mtp": True}),
        (
            "m -sc.method dspark -sc.model d -sc.num_speculative_tokens 7"
            " -sc.enable_adaptive_verification true",
            {"speculative_model": "d", "num_speculative_tokens": 7},
        ),
        (
            "--model-path m --speculative-algorithm DFLASH --speculative-draft-model-path d"
            " --speculative-num-steps 1 --speculative-dflash-block-size 16",
            {"speculative_model": "d", "speculative_num_draft_tokens": 16},
        ),
        ("m -sc.method qwen3_5_mtp -sc.model base", {"mtp": True, "speculative_model": "base"}),
        (
            "--model-path m --speculative-algorithm EAGLE --speculative-num-steps 2",
            {"mtp": True, "num_speculative_tokens": 2},
        ),
        ("--model m --speculative-algo EAGLE --speculative-draft-model-path m", {"mtp": True}),
        (
            "--model-path m --speculative-algorithm NEXTN --speculative-eagle-topk 1"
            " --max-mamba-cache-size 64 --swa-full-tokens-ratio 0.3",
            {"mtp": True, "speculative_eagle_topk": 1}
            | {"max_mamba_cache_size": 64, "swa_full_tokens_ratio": 0.3},
        ),
        (
            "--model-path m --tp 2 --ep 2 --dp 1 --mem-frac 0.75 --moe-runner-backend triton"
            """ --model-loader-extra-config '{"num_threads": 8}' --enable-symm-mem""",
            {"tensor_parallel_size": 2, "gpu_memory_utilization": 0.75},
        ),
        (
            f"""--model m --json-model-override-args '{{"rope_scaling": {YARN_JSON}}}'""",
            {"hf_overrides": {"rope_scaling": YARN}},
        ),
    ],
)
def test_a_recipe_starts(line, fields):
    assert read(line) == EngineConfig(model="m", **fields)


@pytest.mark.parametrize(
    ("line", "feature"),
    [
        ("m -dp 4 --data-parallel-address 10.0.0.1", "joining machines without Ray"),
        ("--model-path m --tp 4 --dp 4 --enable-dp-attention", "replicas that share their experts"),
        ("m --nnodes 2 --master-addr head --headless", "joining machines"),
        ("m -sc.method medusa -sc.model d", "the speculative method 'medusa'"),
        ("m --speculative-algorithm EAGLE --enable-multi-layer-eagle", "another MTP layer"),
        ("m --reasoning-parser-plugin parser.py --reasoning-parser mine", "plugins"),
        ("m --logits-processors package:First package:Second", "plugins"),
        ("m --omni", "diffusion models"),
    ],
)
def test_a_recipe_for_a_missing_feature_is_refused_by_its_name(line, feature):
    with pytest.raises(ConfigError, match=f"does not support {feature}"):
        read(line)
