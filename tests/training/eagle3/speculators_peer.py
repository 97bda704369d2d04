"""Run by the Python that has `speculators`: loads a head, and saves its logits at three depths.

python speculators_peer.py HEAD SAMPLE OUT
"""

import sys

import torch
from safetensors.torch import load_file, save_file
from speculators import SpeculatorModel, SpeculatorModelConfig


@torch.no_grad()
def main(folder, sample, out):
    config = SpeculatorModelConfig.from_pretrained(folder)
    config.transformer_layer_config._attn_implementation = "eager"
    head = SpeculatorModel.from_pretrained(folder, config=config).float().eval()
    logits = []
    head.lm_head.register_forward_hook(lambda _, __, result: logits.append(result[0]))
    stored = load_file(sample)
    taps, tokens = stored["states"][None, :-1, :3].flatten(2).float(), stored["tokens"][None, 1:]
    head(taps, tokens, torch.zeros_like(tokens), ttt_steps=3)
    save_file({"logits": torch.stack(logits)}, out)


if __name__ == "__main__":
    main(*sys.argv[1:])
