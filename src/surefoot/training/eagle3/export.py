"""Saves a head in the layout of the `speculators` package."""

import json
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from surefoot.core.errors import SurefootError
from surefoot.models.heads.kinds import FORMAT, FORMAT_KEY
from surefoot.training.atomic_write import atomic_write
from surefoot.training.eagle3.network import NORM_EPS, ROPE_THETA, Network
from surefoot.training.target import Target

NOT_FINITE = "Training met numbers that are not finite. The last head that was saved is kept."


def export_head(network: Network, target: Target, folder: Path) -> None:
    """Writes the config last, and it never changes in a run, so a folder that has one can load."""
    weights = network.exported().items()
    tensors = {name: weight.to("cpu", torch.bfloat16, copy=True) for name, weight in weights}
    if not all(tensor.isfinite().all() for tensor in tensors.values()):
        raise SurefootError(NOT_FINITE)
    vocabulary, size = network.vocabulary.cpu(), len(target.embedding)
    if len(vocabulary) < size:
        tensors["d2t"] = vocabulary - torch.arange(len(vocabulary))
        tensors["t2d"] = torch.zeros(size, dtype=torch.bool).index_fill(0, vocabulary, True)
    with atomic_write(folder / "model.safetensors") as file:
        file.write(safetensors.torch.save(tensors, {"format": "pt"}))
    with atomic_write(folder / "config.json") as file:
        file.write(json.dumps(_config(network, target), indent=2).encode() + b"\n")


def _config(network: Network, target: Target) -> dict[str, Any]:
    size, hidden = target.embedding.shape
    return {
        FORMAT_KEY: FORMAT,
        "architectures": ["Eagle3DraftModel"],
        "speculators_model_type": "eagle3",
        "dtype": "bfloat16",
        "draft_vocab_size": len(network.vocabulary),
        "eagle_aux_hidden_state_layer_ids": target.taps,
        "norm_before_residual": True,
        "speculators_config": {
            "algorithm": "eagle3",
            "default_proposal_method": "greedy",
            "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": 3}],
            "verifier": {"name_or_path": target.name, "architectures": target.architectures},
        },
        "transformer_layer_config": {
            "model_type": "llama",
            "vocab_size": size,
            "hidden_size": hidden,
            "intermediate_size": len(network.gate),
            "num_hidden_layers": 1,
            "num_attention_heads": network.heads,
            "num_key_value_heads": network.heads,
            "head_dim": network.head_dim,
            "hidden_act": "silu",
            "rms_norm_eps": NORM_EPS,
            "max_position_embeddings": target.context,
            "rope_theta": ROPE_THETA,
            "tie_word_embeddings": False,
        },
    }
