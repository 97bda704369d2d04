"""Serves a decoder that has no file in `families/`, by running transformers' code for it.

- `network.py` builds transformers' modules, without their weights.
- `substitutes.py` puts the backend's matrices, experts and attention into their forward pass.
- `attention.py` describes a layer's attention from the arguments that transformers passes.
- `check.py` runs the network both ways on stand-in weights, and refuses it if they disagree.
- `weights.py` then loads the real ones, and `model.py` is what the engine sees.

Importing these modules takes seconds, so the registry does that only when it needs them.
"""
