"""A model cut into shards gives the bits of the whole one. The ranks are threads here."""

import logging
import random
from collections import Counter
from contextlib import closing
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

from surefoot.checkpoints import open_checkpoint
from surefoot.checkpoints.region import Region
from surefoot.checkpoints.tensors import Tensors
from surefoot.checkpoints.weights import StoredWeights
from surefoot.core.errors import ConfigError
from surefoot.models import check_ranks
from surefoot.models.shard import Shard
from surefoot.models.sites import Sites
from tests import tiny
from tests.checkpoints import packers
from tests.checkpoints.test_formats import VARIANTS, stack_experts
from tests.models.helpers import (
    TOKENS,
    copy,
    dense,
    edit_tensors,
    load,
    load_on,
    model_logprobs,
    on_ranks,
)

SIZES = (2, 3, 4)
SHORT = TOKENS[:6]  # For the reference backend.
NINE_HEADS = {"hidden_size": 72, "num_attention_heads": 9, "num_key_value_heads": 3}
# The tiny models are too narrow to share a sum. These sums have eight leaves, the MLP's uneven.
EIGHT_LEAVES = {"num_attention_heads": 8, "head_dim": 128, "intermediate_size": 11 * 128}
BY_OUTPUTS = "by outputs, since"


def widened(family):
    """Settings with which all of a family's mixers and MLPs have eight leaves."""
    settings = tiny.settings(family)
    if family == "gpt2":
        return {"n_embd": 1024, "n_head": 8, "n_inner": 1024, "n_layer": 1}
    if family in ("gpt_neox", "phi3", "lfm2"):  # Their heads or channels follow the hidden size.
        sizes = {"hidden_size": 1024, "num_attention_heads": 64, "intermediate_size": 1024}
        return sizes | ({"block_auto_adjust_ff_dim": False} if family == "lfm2" else {})
    if family == "deepseek_v3":
        sizes = {"num_attention_heads": 8, "num_key_value_heads": 8, "v_head_dim": 128}
        return sizes | {"intermediate_size": 1024, "moe_intermediate_size": 1024}
    sizes = {"global_head_dim": 256, "shared_expert_intermediate_size": 1024}
    sizes |= {"linear_num_value_heads": 8, "linear_value_head_dim": 128}
    sizes |= {"mamba_num_heads": 16, "mamba_head_dim": 64}
    sizes |= {"moe_shared_expert_intermediate_size": 1024}
    sizes = {name: size for name, size in sizes.items() if name in settings}
    return EIGHT_LEAVES | sizes | ({"moe_intermediate_size": 1024} if family == "glm4_moe" else {})


def sharded(folder, size, device="cpu", tokens=TOKENS, precision="float32", **options):
    def work(backend, group):
        return model_logprobs(load_on(backend, folder, group=group, **options), tokens)

    return on_ranks(size, work, device, precision)[0]


def assert_like_whole(folder, device="cpu", sizes=SIZES, precision="float32", **options):
    tokens = SHORT if device == "reference" else TOKENS
    whole = model_logprobs(load(folder, device, precision, **options)[1], tokens)
    for size in sizes:
        assert torch.equal(sharded(folder, size, device, tokens, precision, **options), whole), size


def alone(rank, size):
    """Enough of a group to load a shard."""
    return SimpleNamespace(rank=rank, size=size)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_every_family(family):
    assert_like_whole(tiny.shared(family))


@pytest.mark.parametrize(
    ("device", "precision", "quantization"),
    [
        ("cpu", "bfloat16", None),
        pytest.param("cpu", "float32", "int4", marks=pytest.mark.slow),
        pytest.param("reference", "bfloat16", None, marks=pytest.mark.slow),
    ],
)
def test_two_four_and_eight_ranks_share_sums(caplog, device, precision, quantization):
    caplog.set_level(logging.INFO, "surefoot.models")
    folder = tiny.shared("llama", **EIGHT_LEAVES, attention_bias=True, mlp_bias=True)
    assert_like_whole(folder, device, (2, 4, 8), precision, quantization=quantization)
    assert BY_OUTPUTS not in caplog.text


@pytest.mark.parametrize(
    "family",
    [
        pytest.param(each, marks=pytest.mark.slow if is_typical else pytest.mark.thorough)
        for each in tiny.FAMILIES
        for is_typical in [each in ("nemotron_h", "qwen3_5_moe", "minimax_m2")]
    ],
)
def test_every_family_shares_sums(caplog, family):
    caplog.set_level(logging.INFO, "surefoot.models")
    folder = tiny.shared(family, **widened(family))
    assert_like_whole(folder, sizes=(2, 8), precision="bfloat16")
    assert_like_whole(folder, sizes=[4], quantization="int4")
    assert BY_OUTPUTS not in caplog.text


@pytest.mark.parametrize("format", tiny.FORMATS)
@pytest.mark.slow
def test_every_format_shares_sums_unless_its_groups_mix_the_inputs(caplog, format):
    caplog.set_level(logging.INFO, "surefoot.models")
    folder = tiny.shared_quantized(format, **EIGHT_LEAVES, num_hidden_layers=1)
    assert_like_whole(folder, sizes=[4])
    assert (BY_OUTPUTS in caplog.text) == ("act-order" in format)
    assert ("groups mix the inputs" in caplog.text) == ("act-order" in format)


@pytest.mark.parametrize(("size", "lora", "why"), [(3, False, "divide"), (2, True, "adapter")])
def test_ranks_that_cannot_share_a_sum_say_why_and_keep_its_tree(caplog, size, lora, why):
    caplog.set_level(logging.INFO, "surefoot.models")
    folder = tiny.shared("llama", **EIGHT_LEAVES, attention_bias=True, mlp_bias=True)

    def work(backend, group):
        return model_logprobs(
            load_on(backend, folder, group=group, sites=Sites() if lora else None)
        )

    assert torch.equal(on_ranks(size, work)[0], model_logprobs(load(folder, "cpu")[1]))
    [message] = [each for each in caplog.messages if BY_OUTPUTS in each]
    assert why in message.partition(BY_OUTPUTS)[2]


@pytest.mark.parametrize(
    ("options", "sizes"),
    [
        (NINE_HEADS, (2, 4, 8, 9)),
        ({"num_key_value_heads": 1, "intermediate_size": 75, "tie_word_embeddings": True}, SIZES),
        ({"attention_bias": True, "mlp_bias": True, "vocab_padding": 7}, SIZES),
    ],
)
def test_sizes_that_do_not_divide(options, sizes):
    assert_like_whole(tiny.shared("llama", **options), sizes=sizes)


@pytest.mark.parametrize(("family", "format"), tiny.FAMILIES_IN_FORMATS)
@pytest.mark.slow
def test_every_format(family, format):
    assert_like_whole(tiny.shared_quantized(format, family))


@pytest.mark.parametrize(
    ("family", "format"),
    [("phi3", "gptq-int4-act-order"), ("mixtral", "gptq-int4-act-order"), ("phi3", "fp8-block")],
)
@pytest.mark.slow
def test_formats_in_fused_tensors_and_experts(family, format):
    assert_like_whole(tiny.shared_quantized(format, family))


@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen3_moe"])
@pytest.mark.slow
def test_quantizing_at_load_rounds_as_in_the_whole(family):
    """Their heads and experts are narrower than a group."""
    assert_like_whole(tiny.shared(family), quantization="int4")


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_fp8_blocks_may_be_cut_anywhere_and_experts_stacked(tmp_path, family):
    packer = partial(packers.fp8, block=(32, 32), scale_name="weight_scale_inv")
    settings = {"quant_method": "fp8", "weight_block_size": [32, 32]}
    source = tiny.shared(family, **NINE_HEADS if family == "llama" else {})
    packers.quantize_checkpoint(source, tmp_path, settings, packer)
    if family == "qwen3_moe":
        edit_tensors(tmp_path, stack_experts)

    assert_like_whole(tmp_path)


def test_pickled_and_random_weights(tmp_path, tiny_gpt2):
    folder = copy(tiny_gpt2, tmp_path)
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()

    assert_like_whole(folder, sizes=[3])
    assert_like_whole(tiny.shared("phi3"), sizes=[3], dummy=True)


@pytest.mark.parametrize("variant", VARIANTS)
def test_any_region_of_any_format_is_exact_and_stays_quantized(tmp_path, variant):
    folder, twin, name = tmp_path / "quantized", tmp_path / "twin", "model.layers.0.mlp.down_proj"
    packers.quantize_checkpoint(tiny.shared_wide(), folder, *VARIANTS[variant], twin)
    matrix, chance = load_file(twin / "model.safetensors")[f"{name}.weight"], random.Random(0)

    def picks(size):
        if chance.random() < 0.3:
            return torch.tensor(chance.sample(range(size), chance.randint(1, size)))
        return slice(*sorted(chance.sample(range(0, size + 1, chance.choice([1, 16, 32])), 2)))

    with closing(StoredWeights(open_checkpoint(folder))) as weights:
        for _ in range(20):
            region = Region(*map(picks, matrix.shape))
            expected = region.of(matrix)
            unpacked = weights.matrix(name, *matrix.shape, region=region)
            assert torch.equal(dense(unpacked, expected.shape[1]), expected), region


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_bits_depend_on_neither_batch_nor_transport_nor_replay(precision):
    def run(shared_memory, **options):
        def work(backend, group):
            model = load_on(backend, tiny.shared("mixtral"), group=group)
            return model_logprobs(model, TOKENS * 4, **options)

        return on_ranks(3, work, "cpu", precision, shared_memory)[0]

    expected = run(True)
    assert torch.equal(run(True, cuts=[1, 2, 7, 300], eager=True), expected)
    assert torch.equal(run(False, cuts=[1, 2, 7, 300]), expected)
    assert torch.equal(run(False, eager=True), expected)


@pytest.mark.parametrize("format", [None, "marlin", "gptq-int4-act-order", "awq", "fp8-block"])
def test_a_rank_reads_and_holds_about_half(monkeypatch, format):
    shape = {"hidden_size": 256, "intermediate_size": 768, "vocab_padding": 48}
    folder = tiny.shared_quantized(format, **shape) if format else tiny.shared_wide(**shape)
    read, counts = Tensors.read, Counter()

    def counting(self, name, *args):
        tensor = read(self, name, *args)
        counts[name] += tensor.nbytes
        return tensor

    def sizes(group):
        counts.clear()
        return load(folder, "cpu", group=group)[1].weight_bytes, counts.total()

    monkeypatch.setattr(Tensors, "read", counting)
    whole = sizes(None)
    for rank in range(2):
        held, was_read = sizes(alone(rank, 2))
        assert held <= 0.55 * whole[0]
        assert was_read <= 0.6 * whole[1]  # Every rank reads all scales.


def test_heads_are_dealt_once_each_with_their_own_keys_and_evenly():
    for kv_heads, per_kv in [(1, 7), (2, 4), (3, 3), (5, 3), (8, 4), (12, 1)]:
        heads = kv_heads * per_kv
        for size in range(1, heads + 1):
            shares = [Shard(alone(rank, size)).heads(heads, kv_heads, 1) for rank in range(size)]
            assert torch.cat([s.results.indices for s in shares]).tolist() == list(range(heads))
            for share in shares:
                q, k, v = share.qkv_rows.split([share.queries, share.kv, share.kv])
                assert torch.equal((k - heads).repeat_interleave(len(q) // len(k)), q // per_kv)
                assert torch.equal(v, k + kv_heads)
            assert min(s.queries for s in shares) > 0
            assert max(s.kv for s in shares) == -(-kv_heads // size)


def test_too_many_ranks_are_refused_before_any_weights_are_read(tmp_path, tiny_llama):
    (copy(tiny_llama, tmp_path) / "model.safetensors").unlink()

    check_ranks(open_checkpoint(tmp_path), 4)
    with pytest.raises(ConfigError, match=r"size 5: .* from 1 to 4"):
        load(tmp_path, group=alone(0, 5))
