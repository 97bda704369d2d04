"""Run by the Python that has `speculators`: saves heads, and what that package computes with them.

python speculators_peer.py TARGET OUT '{"tokens": [...], "variants": [{...}, ...]}'
"""

import json
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file
from speculators.models.eagle3.core import Eagle3DraftModel
from transformers import AutoConfig, AutoModelForCausalLM

STEPS, DRAFT_VOCABULARY = 3, 150


def random_head(target, layer, flags):
    sizes = {"hidden_size": 64, "vocab_size": 400, "intermediate_size": 96, "head_dim": 16}
    sizes |= {"num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 2}
    ids = torch.randperm(sizes["vocab_size"])[:DRAFT_VOCABULARY].sort().values
    head = Eagle3DraftModel.from_training_args(
        AutoConfig.for_model(**sizes | layer),
        t2d=torch.zeros(sizes["vocab_size"], dtype=torch.bool).index_fill(0, ids, True),
        d2t=ids - torch.arange(len(ids)),
        draft_vocab_size=len(ids),
        draft_attn_impl="eager",
        ttt_steps=STEPS,
        verifier_name_or_path=target,
        **{"norm_before_residual": False} | flags,
    )
    for weight in head.parameters():
        noise = torch.randn_like(weight)
        weight.copy_(1 + 0.2 * noise if weight.ndim == 1 else noise / weight.shape[1] ** 0.5)
    return head.eval(), ids


def logits_by_step(head, states, tokens):
    """Row t of step k follows tokens up to t + 1, and then k more as drafts."""
    logits = []
    head.lm_head.register_forward_hook(lambda _, __, result: logits.append(result[0]))
    fused = torch.cat([states[layer][:, :-1] for layer in head.target_layer_ids], -1)
    head(fused, tokens[:, 1:], torch.zeros_like(tokens[:, 1:]), ttt_steps=STEPS)
    return torch.stack(logits)


@torch.no_grad()
def main(target, out, job):
    torch.manual_seed(0)
    tokens = torch.tensor([job["tokens"]])
    model = AutoModelForCausalLM.from_pretrained(target)
    states = model(tokens, output_hidden_states=True).hidden_states
    for index, variant in enumerate(job["variants"]):
        head, ids = random_head(target, variant.pop("layer"), variant)
        head.save_pretrained(out / str(index))
        results = {"logits": logits_by_step(head, states, tokens), "ids": ids}
        save_file(results, out / f"{index}.safetensors")


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), json.loads(sys.argv[3]))
