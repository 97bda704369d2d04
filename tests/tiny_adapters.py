"""Random LoRA adapters for tiny checkpoints, and PEFT as their oracle."""

import functools
import json
import warnings
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from surefoot import LoRARequest
from tests import tiny

ALL_LINEAR = {"target_modules": "all-linear", "r": 5, "lora_alpha": 7}


def by_peft(model, folder, tokens, *, seed=0, safetensors=True, **config):
    """Save an adapter of transformers' `model` with PEFT. Returns its logprobs after each token."""
    from peft import LoraConfig, get_peft_model

    generator = torch.Generator().manual_seed(seed)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        adapted = get_peft_model(model, LoraConfig(**config)).eval()
        for name, parameter in adapted.named_parameters():
            if ".lora_" in name:
                parameter.copy_(0.08 * torch.randn(parameter.shape, generator=generator))
        adapted.save_pretrained(folder, safe_serialization=safetensors)
        logits = adapted(input_ids=torch.tensor([tokens]), use_cache=False).logits
    return logits[0].float().log_softmax(-1)


def build(folder, source, *, rank=4, seed=0, size=0.05, only=""):
    """An adapter of the float checkpoint's layers whose names hold `only`. It needs no PEFT."""
    generator, tensors = torch.Generator().manual_seed(seed), {}
    for name, weight in load_file(Path(source) / "model.safetensors").items():
        module, _, kind = name.rpartition(".")
        in_layer = {"layers", "h"} & set(name.split(".")) and "vision" not in name
        if kind == "weight" and weight.ndim == 2 and in_layer and only in module:
            outputs, inputs = weight.shape[::-1] if ".h." in name else weight.shape  # GPT-2's.
            for factor, shape in (("A", (rank, inputs)), ("B", (outputs, rank))):
                values = size * torch.randn(shape, generator=generator)
                tensors[f"base_model.model.{module}.lora_{factor}.weight"] = values
    return save(folder, tensors, r=rank, lora_alpha=2 * rank)


def save(folder, tensors, **config):
    (folder := Path(folder)).mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA"} | config))
    return folder


@functools.cache
def shared(source):
    """Two requests, once per process: of all layers, and of another rank on layer 1 alone."""
    folder = tiny.scratch_folder()
    first, second = build(folder / "1", source), build(folder / "2", source, rank=19, only=".1.")
    return LoRARequest("first", 1, str(first)), LoRARequest("second", 2, str(second))
