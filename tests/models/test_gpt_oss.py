"""gpt-oss in the layouts in which it is published. test_families.py has it in floats."""

import functools

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, Mxfp4Config

from surefoot.checkpoints import open_checkpoint
from surefoot.core.errors import CheckpointError
from tests import tiny
from tests.checkpoints.packers import as_gpt_oss_is_published
from tests.models.helpers import (
    DEVICES,
    TOKENS,
    copy,
    distance,
    divergence,
    edit_tensors,
    load,
    load_on,
    logprobs,
    model_logprobs,
    on_ranks,
    transformers_logprobs,
)


@functools.cache
def published(width=96):
    source = tiny.shared("gpt_oss", intermediate_size=width)
    return as_gpt_oss_is_published(source, tiny.scratch_folder() / "gpt-oss")


def test_mxfp4_experts_give_the_logprobs_of_transformers_dequantizer():
    model = AutoModelForCausalLM.from_pretrained(
        published(), dtype=torch.float32, quantization_config=Mxfp4Config(dequantize=True)
    )
    with torch.no_grad():
        expected = model.float()(torch.tensor([TOKENS])).logits[0].log_softmax(-1)

    assert distance(logprobs(published()), expected) < 1e-3
    assert divergence(logprobs(published(), "cpu"), expected) < 0.01  # It rounds inputs to 8 bits.


def test_mxfp4_experts_take_no_more_memory_than_on_disk():
    stored = load_file(published() / "model.safetensors")
    assert load(published(), "cpu")[1].weight_bytes == sum(t.nbytes for t in stored.values())


def test_it_runs_in_bfloat16_although_its_config_names_no_dtype():
    assert open_checkpoint(published()).precision == "bfloat16"
    assert open_checkpoint(tiny.shared("gpt_oss")).precision == "float32"


@pytest.mark.parametrize("width", [96, 32])
def test_ranks_cut_mxfp4_experts_between_groups_or_within_them(width):
    folder = published(width)

    def work(backend, group):
        return model_logprobs(load_on(backend, folder, group=group), TOKENS[:30])

    for device in ("reference", "cpu"):
        whole = model_logprobs(load(folder, device)[1], TOKENS[:30])
        assert torch.equal(on_ranks(3, work, device)[0], whole)


@pytest.mark.parametrize("device", DEVICES)
def test_the_activation_is_clamped(tmp_path, device):
    def enlarged(tensors):
        return {n: t * 60 if n.endswith("gate_up_proj_bias") else t for n, t in tensors.items()}

    folder = edit_tensors(copy(tiny.shared("gpt_oss"), tmp_path), enlarged)
    assert distance(logprobs(folder, device), transformers_logprobs(folder)) < 1e-3


def test_experts_may_be_stored_apart_as_llm_compressor_does(tmp_path):
    def apart(tensors):
        for name in [name for name in tensors if name.endswith("_proj")]:
            experts, _, last = name.rpartition(".")
            parts = ["gate_proj", "up_proj"] if last == "gate_up_proj" else [last]
            for kind, stacked in (("weight", name), ("bias", f"{name}_bias")):
                for index, expert in enumerate(tensors.pop(stacked)):
                    for first, part in enumerate(parts):
                        own = expert[..., first :: len(parts)]
                        tensors[f"{experts}.{index}.{part}.{kind}"] = own.t()
        return tensors

    source = tiny.shared("gpt_oss")
    assert torch.equal(logprobs(edit_tensors(copy(source, tmp_path), apart)), logprobs(source))


def test_another_limit_is_refused(tmp_path):
    with pytest.raises(CheckpointError, match="swiglu_limit"):
        load(copy(tiny.shared("gpt_oss"), tmp_path, swiglu_limit=10.0))
