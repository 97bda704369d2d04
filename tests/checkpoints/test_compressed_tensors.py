"""Checkpoints that the compressed-tensors library writes, against its own dequantizer."""

import pytest
import torch
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from compressed_tensors.quantization.lifecycle.forward import dequantize
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from transformers import AutoModelForCausalLM

from tests import tiny
from tests.models.helpers import TOKENS, distance, logprobs


def calibrate(module):
    """Fit each scale to the range of its block, as the simplest observer does."""
    rows, columns = module.weight_scale.shape if module.weight_scale.ndim == 2 else (1, 1)
    blocks = module.weight.data.unflatten(1, (columns, -1)).unflatten(0, (rows, -1))
    overall = getattr(module, "weight_global_scale", None)
    if overall is not None:
        overall.data.copy_(generate_gparam(blocks.min(), blocks.max()))
    fitted = calculate_qparams(
        blocks.amin((1, 3)), blocks.amax((1, 3)), module.quantization_scheme.weights, overall
    )
    for name, value in zip(("weight_scale", "weight_zero_point"), fitted, strict=True):
        if hasattr(module, name):
            getattr(module, name).data.copy_(value.reshape(getattr(module, name).shape))


def exact_nvfp4(module):
    """`decompress_model` takes the same steps, but rounds the weights to bfloat16."""
    shape = module.out_features, module.in_features
    values = unpack_fp4_from_uint8(module.weight_packed, *shape, dtype=torch.float32)
    return dequantize(
        values,
        module.weight_scale.float(),
        args=module.quantization_scheme.weights,
        global_scale=module.weight_global_scale,
    )


SCHEMES = ["W4A16", "W4A16_ASYM", "W8A16", "W8A8", "W4A8", "FP8", "FP8_DYNAMIC", "FP8_BLOCK"]
SCHEMES += ["NVFP4", "MXFP4", "MXFP8"]


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_checkpoint_from_the_library(tmp_path, scheme):
    source = tiny.shared_wide()
    model, twin = (AutoModelForCausalLM.from_pretrained(source) for _ in range(2))
    config = QuantizationConfig(config_groups={scheme: ["Linear"]}, ignore=["lm_head"])
    apply_quantization_config(model, config)
    quantized = {n: m for n, m in model.named_modules() if hasattr(m, "weight_scale")}
    for module in quantized.values():
        calibrate(module)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)

    # The twin gets the library's dequantized weights, but not its rounding of activations.
    exact = {name: exact_nvfp4(module) for name, module in quantized.items() if scheme == "NVFP4"}
    compressor.decompress_model(model)
    for name, module in quantized.items():
        twin.get_submodule(name).weight.data = exact.get(name, module.weight.data.float())
    with torch.no_grad():
        expected = twin(torch.tensor([TOKENS])).logits[0].log_softmax(-1)

    assert distance(logprobs(tmp_path), expected) < 1e-4
    assert 0.01 < distance(logprobs(source), expected) < 5
