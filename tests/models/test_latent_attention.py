"""DeepSeek-V3's attention. The tests of all families cover its twin too."""

import json

import pytest

from surefoot.backends.cpu.backend import CpuBackend
from surefoot.checkpoints import open_checkpoint
from surefoot.core.batch import PAGE_SIZE
from surefoot.core.errors import CheckpointError
from surefoot.models.caches import group_bytes
from surefoot.models.registry import read_config
from tests import tiny
from tests.checkpoints import packers
from tests.models.helpers import DEVICES, distance, load, logprobs, transformers_logprobs
from tests.models.test_shards import assert_like_whole

QUIRKS = {
    "moonlight": {"q_lora_rank": None, "rope_parameters": None, "rms_norm_eps": 1e-2},
    "halves and biases": {"rope_interleave": False, "attention_bias": True, "v_head_dim": 20},
    "real heads": {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "attention_bias": True},
}


@pytest.mark.parametrize("quirk", QUIRKS)
def test_quirks_match_transformers_and_ranks_the_whole(tmp_path, quirk):
    folder = tiny.build(tmp_path, "deepseek_v3", **QUIRKS[quirk])
    expected = transformers_logprobs(folder)
    for device in DEVICES:
        assert distance(logprobs(folder, device), expected) < 1e-3
    assert_like_whole(folder, sizes=[3])


@pytest.mark.parametrize("format", ["fp8-block", "gptq-int4-act-order"])
def test_a_quantized_checkpoint_gives_the_logits_of_its_floats(tmp_path, format):
    """The rope key is a last block of fewer than 128 rows, and `kv_b_proj` is transposed."""
    source, twin = tiny.shared_wide("deepseek_v3"), tmp_path / "twin"
    folder = packers.quantize_checkpoint(source, tmp_path / "a", *packers.FORMATS[format], twin)
    assert distance(logprobs(folder), transformers_logprobs(twin)) < 1e-3


def test_a_token_keeps_its_latent_and_its_rope_key_once():
    _, model = load(tiny.shared("deepseek_v3", kv_lora_rank=512, qk_rope_head_dim=64))
    for kv_format, size in ((None, 2 * 576), ("fp8", 576 + 2 * 2)):
        ops = CpuBackend("bfloat16", "portable", 1, kv_format)
        assert group_bytes(ops, model.keeps).page == model.layers * PAGE_SIZE * size


@pytest.mark.parametrize(
    "setting", [{"scoring_func": "softmax"}, {"topk_method": "greedy"}, {"moe_layer_freq": 2}]
)
def test_other_routing_is_refused_by_its_key(tmp_path, setting):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "deepseek_v3"} | setting))
    with pytest.raises(CheckpointError, match=next(iter(setting))):
        read_config(open_checkpoint(tmp_path))
