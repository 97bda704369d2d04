"""Llama on cuBLAS and torch's fused attention, under a CUDA graph.

Its layers share their weights and their KV, so that it fits beside the engine's model. Both are far
larger than the GPU's cache.
"""

from functools import partial

import torch
from shapes import DEVICE, layer_matrices, random
from timing import seconds
from torch.nn import functional


@torch.inference_mode()
def step_seconds(shape, dtype, streams, rows, context, repeats):
    """A pass over `rows` tokens of each stream: a whole prompt, or one after `context` others."""
    drawn = partial(random, dtype=getattr(torch, dtype))
    hidden, head_dim = shape["hidden_size"], shape["head_dim"]
    heads, kv_heads = shape["num_attention_heads"], shape["num_key_value_heads"]
    q, k, v, out, gate, up, down = (drawn(*size) for size in layer_matrices(shape).values())
    qkv, gate_up, norm = torch.cat([q, k, v]), torch.cat([gate, up]), drawn(hidden)
    table, (cos, sin) = drawn(shape["vocab_size"], hidden), drawn(2, rows, 1, head_dim)
    keys, values = drawn(2, streams, kv_heads, context + rows, head_dim)
    tokens = torch.randint(len(table), [streams * rows], device=DEVICE)

    def attend(x):
        x = (x @ qkv.T).view(streams, rows, -1, head_dim)
        turned = x[:, :, : heads + kv_heads]
        turned = torch.addcmul(turned * cos, turned.roll(head_dim // 2, -1), sin).transpose(1, 2)
        keys[:, :, context:] = turned[:, heads:]
        values[:, :, context:] = x[:, :, -kv_heads:].transpose(1, 2)
        if rows == 1:  # As rows of their KV head, a group's queries share each read of it.
            queries = turned[:, :heads].reshape(streams, kv_heads, -1, head_dim)
            return functional.scaled_dot_product_attention(queries, keys, values)
        return functional.scaled_dot_product_attention(
            turned[:, :heads], keys, values, is_causal=True, enable_gqa=True
        ).transpose(1, 2)

    def step():
        x = table[tokens]
        for _ in range(shape["num_hidden_layers"]):
            x.addmm_(attend(functional.rms_norm(x, [hidden], norm)).reshape(len(x), -1), out.T)
            gates, rest = (functional.rms_norm(x, [hidden], norm) @ gate_up.T).chunk(2, dim=1)
            x.addmm_(functional.silu(gates) * rest, down.T)
        return (functional.rms_norm(x[rows - 1 :: rows], [hidden], norm) @ table.T).argmax(1)

    if DEVICE != "cuda":
        return seconds(step, repeats)
    step()  # cuBLAS must have started before a capture.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return seconds(graph.replay, repeats)
