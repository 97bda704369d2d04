"""Checkpoints that the compressed-tensors library writes, against its own dequantizer."""

import pytest
import torch
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from compressed_tensors.quantization.utils import calculate_qparams
from transformers import AutoModelForCausalLM

from tests import tiny
from tests.models.helpers import TOKENS, distance, logprobs


def calibrate(module):
    """Fit each scale to the range of its block, as the simplest observer does."""
    rows, columns = module.weight_scale.shape if module.weight_scale.ndim == 2 else (1, 1)
    blocks = module.weight.data.unflatten(1, (columns, -1)).unflatten(0, (rows, -1))
    fitted = calculate_qparams(
        blocks.amin((1, 3)), blocks.amax((1, 3)), module.quantization_scheme.weights
    )
    for name, value in zip(("weight_scale", "weight_zero_point"), fitted, strict=True):
        if hasattr(module, name):
            getattr(module, name).data.copy_(value.reshape(getattr(module, name).shape))


@pytest.mark.parametrize(
    "scheme", ["W4A16", "W4A16_ASYM", "W8A16", "W8A8", "W4A8", "FP8", "FP8_DYNAMIC", "FP8_BLOCK"]
)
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
    compressor.decompress_model(model)
    for name, module in quantized.items():
        twin.get_submodule(name).weight.data = module.weight.data
    with torch.no_grad():
        expected = twin(torch.tensor([TOKENS])).logits[0].log_softmax(-1)

    assert distance(logprobs(tmp_path), expected) < 1e-4
    assert 0.01 < distance(logprobs(source), expected) < 5
