"""The three kinds of head in plain torch, over tensors with their published names.

They are written as the methods' authors describe them, with no cache and none of our code: row t
pairs state t with token t + 1, at position t. Each `step` maps `[..., rows, width]` states and
their tokens to logits and to the next states.
"""

import math

import torch
from torch.nn import functional


def rms(x, eps):
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt()


class Plain:
    def __init__(self, config, tensors, embedding, output):
        """`embedding` and `output` are the target's."""
        self.config = config | config.get("transformer_layer_config", {})
        self.tensors = {"embed_tokens.weight": embedding, "lm_head.weight": output} | tensors

    def first(self, states):
        """What it reads, from a target's `hidden_states`."""
        return states[-1]

    def draft(self, states, tokens, path):
        """The logits after `tokens` and then `path`. The target has seen all but the last token."""
        rows = self.first(states)[: len(tokens) - 1]
        for depth in range(len(path) + 1):
            logits, news = self.step(depth, rows, torch.tensor([*tokens[1:], *path[:depth]]))
            rows = torch.cat([rows, news[-1:]])
        return logits[-1]

    def flag(self, name):
        return self.config.get(name, False)

    def linear(self, name, x):
        weight, bias = self.tensors[f"{name}.weight"], self.tensors.get(f"{name}.bias")
        return functional.linear(x, weight, bias)

    def embed(self, name, tokens):
        return functional.embedding(tokens, self.tensors[f"{name}.weight"])


class Eagle(Plain):
    def step(self, depth, states, tokens):
        x = self.linear("fc", torch.cat([self.embed("embed_tokens", tokens), states], -1))
        x = self.rest("layers.0", x + self.attend("layers.0", x))
        return self.linear("lm_head", x), x

    def norm(self, name, x):
        return rms(x, self.config["rms_norm_eps"]) * self.tensors[f"{name}.weight"]

    def attend(self, layer, x):
        size = self.config["head_dim"]
        frequencies = self.config["rope_theta"] ** (-torch.arange(0, size, 2) / size)
        angles = (torch.arange(x.shape[-2])[:, None] * frequencies).repeat(1, 2)

        def heads(part):
            y = self.linear(f"{layer}.self_attn.{part}_proj", x)
            y = y.unflatten(-1, (-1, size)).transpose(-2, -3)
            if f"{layer}.self_attn.{part}_norm.weight" in self.tensors:
                y = self.norm(f"{layer}.self_attn.{part}_norm", y)
            if part == "v":
                return y
            low, high = y.chunk(2, -1)
            return y * angles.cos() + torch.cat([-high, low], -1) * angles.sin()

        y = functional.scaled_dot_product_attention(
            *map(heads, "qkv"), is_causal=True, enable_gqa=True
        )
        return self.linear(f"{layer}.self_attn.o_proj", y.transpose(-2, -3).flatten(-2))

    def rest(self, first, x):
        """All that follows the first layer's attention."""
        x = x + self.mlp(first, x)
        for layer in (f"layers.{i}" for i in range(1, self.config["num_hidden_layers"])):
            x = x + self.attend(layer, self.norm(f"{layer}.input_layernorm", x))
            x = x + self.mlp(layer, x)
        return x

    def mlp(self, layer, x):
        x = self.norm(f"{layer}.post_attention_layernorm", x)
        gate, up = (self.linear(f"{layer}.mlp.{part}_proj", x) for part in ("gate", "up"))
        return self.linear(f"{layer}.mlp.down_proj", functional.silu(gate) * up)


class Eagle3(Eagle):
    def first(self, states):
        layers = len(states) - 1
        ids = self.config.get("eagle_aux_hidden_state_layer_ids", [2, layers // 2, layers - 3])
        if nested := self.config.get("eagle_config"):
            ids = [1 + i for i in nested["eagle_aux_hidden_state_layer_ids"]]
        parts = [states[i] for i in ids]
        if self.flag("fc_norm"):
            parts = [self.norm(f"fc_norm.{i}", part) for i, part in enumerate(parts)]
        x = torch.cat(parts, -1)
        return self.linear("fc", self.norm("input_norm", x) if self.flag("norm_before_fc") else x)

    def step(self, depth, states, tokens):
        layer = "layers.0" if "speculators_model_type" in self.config else "midlayer"
        normed = self.norm(f"{layer}.hidden_norm", states)
        token = self.norm(f"{layer}.input_layernorm", self.embed("embed_tokens", tokens))
        skipped = normed if self.flag("norm_before_residual") else states
        x = self.rest(layer, skipped + self.attend(layer, torch.cat([token, normed], -1)))
        final = self.norm("norm", x)
        logits = self.linear("lm_head", final)
        if "t2d" in self.tensors:
            spread = logits.new_full((*logits.shape[:-1], self.config["vocab_size"]), -1e30)
            logits = spread.index_copy(-1, self.tensors["t2d"].nonzero()[:, 0], logits)
        return logits, final if self.flag("norm_output") else x


class Mlp(Plain):
    def first(self, states):
        return rms(states[-1], 1e-6) / math.sqrt(2) if self.flag("scale_input") else states[-1]

    def step(self, depth, states, tokens):
        tied = self.flag("tie_weights")
        own, projection = (0, min(depth, 1)) if tied else (depth, depth)
        embedded = self.embed(f"emb.{own}", tokens)
        alpha = 0.5 ** (0.5 / self.config["n_predict"])
        beta = math.sqrt((1 - alpha**2) * embedded.shape[-1] / 2)
        x = rms(self.linear(f"proj.{projection}", states) + beta / alpha * embedded, 1e-6)
        x = functional.gelu(x * self.tensors[f"ln.{own}.weight"] + self.tensors[f"ln.{own}.bias"])
        return self.linear(f"head.{own}", x), x

    def draft(self, states, tokens, path):
        state = self.first(states)[len(tokens) - 2]
        for depth, token in enumerate([tokens[-1], *path]):
            logits, state = self.step(depth, state, torch.tensor(token))
        return logits
