"""Tiny DFlash, DFlash2 and DSpark heads, on transformers' Qwen3 or Gemma 4 layers.

There is no cache. The context and the blocks are one sequence under a mask, and hooks put the
context in place of each layer's normed input, which is where its keys and values come from.
"""

import functools
import json
from dataclasses import dataclass

import torch
from safetensors.torch import save_file
from torch.nn import functional
from transformers import AutoConfig, AutoModel

from tests import tiny

MASK, RANK, TOP_K, TAPS, GROUP = 1, 48, 24, 2, 8
_LAYERS = {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
_LAYERS |= {"head_dim": 32, "intermediate_size": 96, "rms_norm_eps": 1e-5, "pad_token_id": None}
_GEMMA = {"global_head_dim": 32, "num_global_key_value_heads": 1, "attention_k_eq_v": True}
_GEMMA |= {"hidden_size_per_layer_input": 0}


@dataclass(frozen=True)
class Design:
    """What a head computes, whichever way its config spells that."""

    kind: str = "dflash"
    family: str = "qwen3"
    taps: tuple = (0, 1)  # Indices into the target's `hidden_states`.
    rows: int = 4
    anchor_predicts: bool = False
    window: int | None = None  # Of the first layer.
    causal: tuple = ()  # The types of layer that are causal inside a block.
    interleaved: bool = False
    vocabulary: int | None = None
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    cap: float | None = None


def usual(kind):
    """A design, and its entries in the config, as its authors publish it."""
    common = {"block_size": 4, "mask_token_id": MASK, "target_layer_ids": [-1, 0]}
    if kind == "dspark":
        entries = {"architectures": ["Qwen3DSparkModel"], "markov_rank": RANK}
        return Design(kind, rows=3, anchor_predicts=True), common | entries | {"block_size": 3}
    if kind == "dflash2":
        common |= {"conv_kernel_size": TAPS, "conv_group_size": GROUP}
        common |= {"selector_rank": RANK, "selector_top_k": TOP_K}
    name = "DFlash2DraftModel" if kind == "dflash2" else "DFlashDraftModel"
    return Design(kind), {"architectures": [name], "dflash_config": common}


class Twin:
    def __init__(self, design, target):
        """`target` is a transformers model."""
        self.design, self.target = design, target
        self.embedding = target.get_input_embeddings().weight
        (tokens, hidden), generator = self.embedding.shape, torch.Generator().manual_seed(0)
        first = "sliding_attention" if design.window else "full_attention"
        self.config = _LAYERS | {"hidden_size": hidden, "vocab_size": tokens}
        self.config |= {"layer_types": [first, "full_attention"]}
        if design.family == "qwen3":
            self.config |= {"rope_theta": 500.0, "use_sliding_window": bool(design.window)}
            self.config |= {"sliding_window": design.window}
        else:
            self.config |= _GEMMA
        with torch.random.fork_rng():
            config = AutoConfig.for_model(design.family, **json.loads(json.dumps(self.config)))
            self.layers = AutoModel.from_config(config)
        self.layers.embed_tokens = None

        shapes = {"fc.weight": [hidden, len(design.taps) * hidden], "hidden_norm.weight": [hidden]}
        if design.vocabulary:
            shapes["lm_head.weight"] = [design.vocabulary, hidden]
        if design.kind == "dspark":
            shapes["markov_head.markov_w1.weight"] = [tokens, RANK]
            shapes["markov_head.markov_w2.weight"] = [design.vocabulary or tokens, RANK]
            shapes["confidence_head.proj.weight"] = [1, hidden + RANK]
        if design.kind == "dflash2":
            shapes["candidate_selector.hidden_projection.weight"] = [RANK, hidden]
            for side in ("predecessor", "successor"):
                shapes[f"candidate_selector.{side}_codebook"] = [tokens, RANK]
            for name in (
                f"layers.{i}.{part}_conv" for i in (0, 1) for part in ("attention", "mlp")
            ):
                shapes[f"{name}.base_kernel"] = [2, TAPS, hidden]
                shapes[f"{name}.kernel_projection.weight"] = [2 * TAPS * hidden // GROUP, hidden]
        self.tensors = {name: torch.empty(shape) for name, shape in shapes.items()}
        self.tensors |= self.layers.state_dict(keep_vars=True)
        for name, tensor in self.tensors.items():
            noise = torch.randn(tensor.shape, generator=generator)
            noise = 1 + 0.2 * noise if tensor.ndim == 1 else noise / tensor.shape[-1] ** 0.5
            tensor.requires_grad_(False).copy_(noise + 0.7 * name.endswith("base_kernel"))
        self.ids = torch.randperm(tokens, generator=generator)[: design.vocabulary].sort().values
        for index, layer in enumerate(self.layers.layers):
            self._hook(f"layers.{index}.attention_conv", layer.input_layernorm, layer.self_attn)
            self._hook(f"layers.{index}.mlp_conv", layer.post_attention_layernorm, layer.mlp)

    def save(self, folder, entries):
        tensors = {name: tensor.detach().clone() for name, tensor in self.tensors.items()}
        for name in tensors if self.design.interleaved else ():
            if name.split(".")[-2] in ("q_proj", "k_proj", "q_norm", "k_norm"):
                halves = tensors[name].unflatten(0, (-1, 2, _LAYERS["head_dim"] // 2))
                tensors[name] = halves.transpose(1, 2).flatten(0, 2).contiguous()
        if self.design.vocabulary:
            tensors["d2t"] = self.ids - torch.arange(len(self.ids))
        layers = self.config | {"model_type": self.design.family}
        nests = "speculators_model_type" in entries
        config = ({"transformer_layer_config": layers} if nests else layers) | entries
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "config.json").write_text(json.dumps(config))
        save_file(tensors, folder / "model.safetensors")
        return folder

    def oracle(self, rows=None):
        """The logits after a sequence's tokens and a drafted path, from a block of `rows`."""

        @functools.cache
        def block(tokens):
            # Padded, since transformers gives a short sequence other rope factors than a long one.
            padded = torch.tensor([tokens + (0,) * (40 - len(tokens))])
            states = self.target(padded, output_hidden_states=True).hidden_states
            anchor = torch.tensor([len(tokens) - 1])
            return self.finals(states, padded, anchor, rows or self.design.rows)[0, 0]

        def logits(tokens, path):
            return self.logits(block(tokens)[len(path)], torch.tensor((*tokens, *path)[-1]))

        return logits

    def finals(self, states, tokens, anchors, rows):
        """`[sequences, anchors, depth, hidden]`: the states that predict the tokens after each."""
        design, tensors, length = self.design, self.tensors, tokens.shape[1]
        fused = torch.cat([states[tap] for tap in design.taps], -1) @ tensors["fc.weight"].T
        self._context = functional.rms_norm(
            fused, fused.shape[-1:], tensors["hidden_norm.weight"], _LAYERS["rms_norm_eps"]
        )
        self._rows = rows
        ids = functional.pad(tokens[:, anchors, None], (0, rows - 1), value=MASK).flatten(1)
        inputs = torch.cat([self._context, self.embedding[ids] * design.embedding_scale], 1)

        at = torch.cat([torch.arange(length), (anchors[:, None] + torch.arange(rows)).flatten()])
        anchor = torch.cat([-1 - torch.arange(length), anchors.repeat_interleave(rows)])
        sees = (anchor[:, None] == anchor) | (anchor < 0) & (at < anchor[:, None])
        masks = {"full_attention": sees}
        masks["sliding_attention"] = sees & (at[:, None] - at < (design.window or length))
        masks |= {kind: masks[kind] & (at <= at[:, None]) for kind in design.causal}
        finals = self.layers(
            inputs_embeds=inputs,
            position_ids=at[None],
            attention_mask={kind: mask[None, None] for kind, mask in masks.items()},
            use_cache=False,
        ).last_hidden_state
        return finals[:, length:].unflatten(1, (-1, rows))[:, :, 1 - design.anchor_predicts :]

    def logits(self, finals, previous, top_k=TOP_K):
        design, tensors = self.design, self.tensors
        output = tensors.get("lm_head.weight", self.target.get_output_embeddings().weight)
        logits = finals @ output.T * design.logit_scale
        if design.cap:
            logits = design.cap * (logits / design.cap).tanh()
        if design.kind == "dspark":
            code = tensors["markov_head.markov_w1.weight"][previous]
            logits = logits + code @ tensors["markov_head.markov_w2.weight"].T
        if design.kind == "dflash2":
            code = tensors["candidate_selector.predecessor_codebook"][previous]
            code = code * (finals @ tensors["candidate_selector.hidden_projection.weight"].T)
            scored = logits + code @ tensors["candidate_selector.successor_codebook"].T
            logits = scored.where(logits >= logits.topk(top_k).values[..., -1:], -1e30)
        full = logits.new_full((*logits.shape[:-1], len(self.embedding)), -1e30)
        return full.index_copy(-1, self.ids, logits)

    def fit(self, texts, steps):
        """Teach it what the target would say after each true token of these texts."""
        lesson = self.target(texts, output_hidden_states=True)
        chances, rows = lesson.logits.softmax(-1), self.design.rows
        weights = [tensor.requires_grad_() for tensor in self.tensors.values()]
        optimizer = torch.optim.Adam(weights, betas=(0.8, 0.95), fused=True)
        generator = torch.Generator().manual_seed(0)
        for step in range(steps):
            optimizer.param_groups[0]["lr"] = 0.01 * min(1, 3 * (1 - step / steps))
            batch = torch.randint(len(texts), (8, 1), generator=generator)
            anchors = torch.randperm(texts.shape[1] - rows, generator=generator)[:12]
            states = [layer[batch[:, 0]] for layer in lesson.hidden_states]
            finals = self.finals(states, texts[batch[:, 0]], anchors, rows)
            before = batch[..., None], anchors[:, None] + torch.arange(finals.shape[2])
            guesses = self.logits(finals, texts[before], tiny.VOCAB_SIZE).log_softmax(-1)
            if self.design.kind == "dflash2":  # The selector sees only what ranks high without it.
                guesses = guesses + self.target.get_output_embeddings()(finals).log_softmax(-1)
            optimizer.zero_grad()
            (-(chances[before] * guesses).sum(-1).mean()).backward()
            optimizer.step()
        for tensor in weights:
            tensor.requires_grad_(False)
        return self

    def _hook(self, name, norm, sublayer):
        """Only the blocks' rows count. Those of the context are just there to give their KV."""
        base = self.tensors.get(f"{name}.base_kernel")
        kernels = []

        def convolved(x, side):
            length = self._context.shape[1]
            blocks = x[:, length:].unflatten(1, (-1, self._rows))
            if base is not None:
                if side == 0:
                    own = blocks @ self.tensors[f"{name}.kernel_projection.weight"].T
                    own = own.unflatten(-1, (2, TAPS, -1)).repeat_interleave(GROUP, -1)
                    kernels[:] = (base + own).unbind(-3)
                shifted = [functional.pad(blocks, (0, 0, tap, -tap)) for tap in range(TAPS)]
                blocks = (kernels[side] * torch.stack(shifted, -2)).sum(-2)
            return torch.cat([self._context, blocks.flatten(1, 2)], 1)

        def after(module, inputs, result):
            return (convolved(result[0], 1), None) if "attention" in name else convolved(result, 1)

        norm.register_forward_hook(lambda module, inputs, result: convolved(result, 0))
        sublayer.register_forward_hook(after)
