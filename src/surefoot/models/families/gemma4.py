"""Gemma 4's language model: Gemma 3's layout, with larger heads in the layers of full attention.

The 26B model has experts beside each MLP. In the E models, the later layers borrow their KV, and
every layer has an input of its own.
"""

from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any

import torch
from msgspec import Meta, Struct
from torch import Tensor

from surefoot.backends.ops import Attention, Backend, Matrix, Pass, Routing, Rows
from surefoot.core.batch import Batch, single_rows
from surefoot.models.caches import Borrowed, Kept, LayerCaches, Paged
from surefoot.models.families.gemma3 import Gemma3, Gemma3Config, rounded_root
from surefoot.models.families.llama import LlamaConfig, load_gated_mlp
from surefoot.models.layers.blocks import Block, Mixer, Mlp, Norm, SandwichBlock
from surefoot.models.layers.experts import load_experts
from surefoot.models.layers.projections import JoinedExperts, Projection
from surefoot.models.layers.rope import Rope
from surefoot.models.loader import Loader
from surefoot.models.model import MAX_COUNT, MAX_SIZE, Count, Length, Size, activation

_CountOrZero = Annotated[int, Meta(ge=0, le=MAX_COUNT)]


class _Heads(Struct, forbid_unknown_fields=True):
    head_dim: Count | None = None
    num_key_value_heads: Count | None = None


class Gemma4Config(Gemma3Config, kw_only=True):
    model_type: str | None = None
    vocab_size: Size = 262144
    num_hidden_layers: Count = 30
    sliding_window: Length | None = 512
    use_bidirectional_attention: bool | str | None = None

    global_head_dim: Count = 512
    num_global_key_value_heads: Count | None = None
    per_layer_config: dict[str, _Heads] | None = None  # The newer spelling of those two.
    attention_k_eq_v: bool = False
    num_kv_shared_layers: _CountOrZero = 0
    use_double_wide_mlp: bool = False

    hidden_size_per_layer_input: _CountOrZero | None = 256
    vocab_size_per_layer_input: Annotated[int, Meta(ge=0, le=MAX_SIZE)] = 262144

    enable_moe_block: bool = False
    num_experts: Size | None = None
    top_k_experts: Size | None = None
    moe_intermediate_size: Size | None = None

    def __post_init__(self) -> None:
        if self.model_type == "gemma4_unified_text":  # It has neither, so it need not say so.
            self.hidden_size_per_layer_input, self.enable_moe_block = 0, False
        if self.per_layer_config:  # Its keys are padded with zeros.
            self.per_layer_config = {str(int(k)): v for k, v in self.per_layer_config.items()}
        super().__post_init__()
        for layer in range(self.num_hidden_layers):
            if self.num_attention_heads % self.heads(layer).kv_heads:
                raise ValueError(f"the KV heads of layer {layer} must divide num_attention_heads")
            if self.heads(layer) != self.heads(self.kv_owner(layer)):
                raise ValueError(f"layer {layer} has other heads than the KV that it shares")
        if self.hidden_size_per_layer_input and self.vocab_size_per_layer_input < self.vocab_size:
            raise ValueError("vocab_size_per_layer_input is less than vocab_size")
        if self.enable_moe_block:
            if not (self.num_experts and self.top_k_experts and self.moe_intermediate_size):
                raise ValueError(
                    "enable_moe_block needs num_experts, top_k_experts and moe_intermediate_size"
                )
            if self.top_k_experts > self.num_experts:
                raise ValueError("top_k_experts is more than num_experts")

    def max_ranks(self) -> int:
        return min(super().max_ranks(), self.moe_intermediate_size or MAX_COUNT)

    def slides(self, layer: int) -> bool:
        return layer < self.num_hidden_layers - 1 and super().slides(layer)

    def heads(self, layer: int) -> Paged:
        own = _Heads()
        if self.per_layer_config is not None:
            own = self.per_layer_config.get(str(layer), own)
        elif not self.slides(layer):
            fewer = self.num_global_key_value_heads if self.attention_k_eq_v else None
            own = _Heads(self.global_head_dim, fewer)
        kv_heads = own.num_key_value_heads or self.kv_heads
        return Paged(kv_heads, own.head_dim or self.head_size, self.window(layer))

    def borrows(self, layer: int) -> bool:
        return layer >= self.num_hidden_layers - self.num_kv_shared_layers

    def kv_owner(self, layer: int) -> int:
        """The layer itself, or the last one of its type before those that share their KV."""
        last = min(layer, self.num_hidden_layers - self.num_kv_shared_layers - 1)
        for owner in range(last, -1, -1):
            if self.slides(owner) == self.slides(layer):
                return owner
        raise ValueError(f"num_kv_shared_layers leaves no KV for layer {layer} to share")

    def rope_settings(self, layer: int) -> dict[str, Any]:
        settings = super().rope_settings(layer)
        if self.slides(layer) or settings.keys() & {"rope_type", "type"}:
            return settings
        return {"rope_type": "proportional", "partial_rotary_factor": 0.25} | settings

    def rope(self, layer: int) -> Rope:
        sizes = {
            "head_dim": self.heads(layer).head_dim,
            "max_position_embeddings": self.max_position_embeddings,
        }
        rope = Rope.parse({"rope_theta": self.rope_theta}, self.rope_settings(layer), sizes)
        if rope.dimensions < rope.head_dim:  # It would pair other dimensions than in training.
            raise ValueError("partial_rotary_factor needs the rope type 'proportional'")
        return rope

    def load_norm(self, load: Loader, name: str, size: int | None = None) -> Norm:
        return LlamaConfig.load_norm(self, load, name, size)  # By w, and not by 1 + w.


@dataclass(frozen=True)
class NormedAttention(Mixer):
    qkv: Matrix  # Only the queries, if it borrows its KV.
    norms: Norm  # Of all those heads side by side, since values are normed too.
    attention: Attention
    kept: Paged | Borrowed
    out: Projection

    @property
    def keeps(self) -> tuple[Kept, ...]:
        return (self.kept,)

    def mix(self, ops: Backend, x: Tensor, rows: Rows, caches: LayerCaches) -> Tensor:
        heads = len(self.norms.weight) // self.attention.head_dim
        qkv = ops.rms_norm(ops.linear(x, self.qkv), self.norms.weight, self.norms.eps, heads)
        return ops.attention(qkv, rows, caches[0], self.attention)


@dataclass(frozen=True)
class _SideExperts:
    """Experts that run beside the MLP. Each of the two has its own norms."""

    router_norm: Norm
    router: Matrix
    routing: Routing
    input_norm: Norm
    experts: JoinedExperts
    output_norm: Norm
    dense_norm: Norm

    def __call__(self, ops: Backend, x: Tensor, dense: Tensor) -> Tensor:
        routes = ops.route(ops.linear(self.router_norm(ops, x), self.router), self.routing)
        routed = self.output_norm(ops, self.experts(ops, self.input_norm(ops, x), routes))
        return ops.add(self.dense_norm(ops, dense), routed)


@dataclass(frozen=True)
class _LayerInput:
    """A layer's own embedding plus a projection of the model's, gated by the residual stream."""

    embed: Callable[[Rows], Tensor]
    embed_own: Callable[[Rows], Tensor]
    projection: Matrix
    projection_norm: Norm
    gate: Matrix  # With its activation.
    out: Matrix
    output_norm: Norm

    def __call__(self, ops: Backend, x: Tensor, rows: Rows) -> Tensor:
        projected = self.projection_norm(ops, ops.linear(self.embed(rows), self.projection))
        gated = ops.multiply(ops.linear(x, self.gate), ops.add(projected, self.embed_own(rows)))
        return self.output_norm(ops, ops.linear(gated, self.out))


@dataclass(frozen=True)
class _Block(SandwichBlock):
    experts: _SideExperts | None
    own_input: _LayerInput | None
    scale: Tensor

    def __call__(self, ops: Backend, x: Tensor, rows: Rows, caches: LayerCaches) -> Tensor:
        return self.finish(ops, x, self.mix(ops, x, rows, caches), rows)

    def finish(self, ops: Backend, x: Tensor, mixed: Tensor, rows: Rows = None) -> Tensor:
        x = ops.add(x, self.attended_norm(ops, self.mixer.project(ops, mixed)))
        y = self.mlp(ops, self.mlp_norm(ops, x))
        x = ops.add(x, self.mlp_output_norm(ops, self.experts(ops, x, y) if self.experts else y))
        if self.own_input:
            x = ops.add(x, self.own_input(ops, x, rows))
        return ops.scale(x, self.scale)


class Gemma4(Gemma3):
    architectures = (
        "Gemma4ForCausalLM",
        "Gemma4ForConditionalGeneration",
        "Gemma4UnifiedForCausalLM",
        "Gemma4UnifiedForConditionalGeneration",
    )
    model_types = ("gemma4_text", "gemma4", "gemma4_unified_text", "gemma4_unified")
    config_type = Gemma4Config
    config: Gemma4Config
    _finish: Callable[[Tensor, Sequence[int]], Tensor] | None = None  # For the last pass.

    def __init__(self, config: Gemma4Config, load: Loader, max_model_len: int) -> None:
        load.wants_embedding |= load.wants_head  # The assistant uses it, in the last stage.
        super().__init__(config, load, max_model_len)
        self.shared_taps = (0,) if config.hidden_size_per_layer_input else ()

    def compile_unfinished(self, caches: Sequence[LayerCaches], max_rows: int, eager: bool) -> Pass:
        """An E model stops before the layers that borrow their KV, which are most of its work.

        Those need each row's token and path, so `finish` runs them as a pass of its own.
        """
        if not self.config.hidden_size_per_layer_input:
            return super().compile_unfinished(caches, max_rows, eager)
        cut = self.layers - self.config.num_kv_shared_layers
        overrun = self.max_overrun
        if overrun:  # An image's rows could not run one by one.
            cut = self.layers
        hidden, first = self.hidden_size, self.stage.first
        inputs = torch.zeros(max_rows + overrun, hidden, device=self.ops.device)

        def early(rows: Rows) -> Tensor:
            x, _ = self.run_layers(rows, caches, end=cut)
            return self.ops.concat([x, self.inputs(rows)]) if first else x

        def late(rows: Rows) -> Tensor:
            x = self.ops.feed(inputs, rows)
            for block, cache in zip(self.blocks[cut:], caches[cut:], strict=True):
                x = block(self.ops, x, rows, cache)
            return self.norm(self.ops, x)

        run_early, run_late = (self._compile(each, max_rows, eager) for each in (early, late))

        def run(batch: Batch, last_tokens: Tensor | None = None) -> Tensor:
            kept = deepcopy(batch)  # A sequence that ends meanwhile empties its page tables.

            def finish(unfinished: Tensor, rows: Sequence[int]) -> Tensor:
                picked = unfinished[list(rows)]
                inputs[: len(rows)] = picked[:, :hidden]
                if first:  # The layers find these rows' embeddings there.
                    self.inbox.fill(picked)
                return run_late(single_rows(kept, rows), last_tokens)

            self._finish = finish
            return run_early(batch, last_tokens)

        return run

    def finish(self, unfinished: Tensor, rows: Sequence[int]) -> Tensor:
        return (self._finish or super().finish)(unfinished, rows)

    def load_block(self, load: Loader, name: str, layer: int) -> Block:
        config = self.config

        def norm(part: str) -> Norm:
            return config.load_norm(load, f"{name}.{part}_layernorm")

        return _Block(
            mixer_norm=norm("input"),
            mixer=self.load_mixer(load, name, layer),
            attended_norm=norm("post_attention"),
            mlp_norm=norm("pre_feedforward"),
            mlp=self.load_mlp(load, name, layer),
            mlp_output_norm=norm("post_feedforward"),
            experts=self._load_experts(load, name) if config.enable_moe_block else None,
            own_input=self._load_input(load, name, layer),
            scale=load.vector(f"{name}.layer_scalar", 1).repeat(self.hidden_size),
        )

    def load_mixer(self, load: Loader, block: str, layer: int) -> Mixer:
        config, name, borrows = self.config, f"{block}.self_attn", self.config.borrows(layer)
        (kv_heads, size, window, *_), bias = config.heads(layer), config.attention_bias
        own = load.shard.heads(config.num_attention_heads, kv_heads, size)
        queries, keys = config.num_attention_heads * size, kv_heads * size

        parts, rows = {f"{name}.q_proj": queries}, own.results.indices
        norms = [load.vector(f"{name}.q_norm.weight", size).repeat(own.queries)]
        if not borrows:
            parts, rows = parts | {f"{name}.k_proj": keys}, own.qkv_rows
            if config.attention_k_eq_v and not config.slides(layer):
                rows = rows.where(rows < queries + keys, rows - keys)  # The keys' rows again.
            else:
                parts[f"{name}.v_proj"] = keys
            key_norms = load.vector(f"{name}.k_norm.weight", size).repeat(own.kv)
            norms += [key_norms, torch.ones_like(key_norms)]
        else:  # A checkpoint may store these, though nothing reads them.
            load.ignore(*(f"{name}.{part}" for part in ("k_proj", "v_proj", "k_norm")))

        rope = self.rotations[config.rope(layer)].table
        # An image's rows see each other only in the layers with a window.
        attention = Attention(
            own.queries,
            own.kv,
            size,
            1.0,
            window,
            rope,
            borrows=borrows,
            bidirectional=bool(window),
        )
        return NormedAttention(
            load.linear(parts, self.hidden_size, bias=bias, rows=rows),
            Norm(torch.cat(norms), config.rms_norm_eps),
            attention,
            Borrowed(config.kv_owner(layer)) if borrows else Paged(own.kv, size, window),
            load.projection(f"{name}.o_proj", self.hidden_size, own.results, bias=bias),
        )

    def load_mlp(self, load: Loader, block: str, layer: int) -> Mlp:
        config = self.config
        doubled = config.use_double_wide_mlp and config.borrows(layer)
        width = config.intermediate_size * (2 if doubled else 1)
        return load_gated_mlp(load, config, f"{block}.mlp", width)

    def _load_experts(self, load: Loader, block: str) -> _SideExperts:
        config, hidden, router = self.config, self.hidden_size, f"{block}.router"
        count, top_k, width = config.num_experts, config.top_k_experts, config.moe_intermediate_size
        assert count and top_k and width
        scales = load.vector(f"{router}.per_expert_scale", count)
        return _SideExperts(
            Norm(load.vector(f"{router}.scale", hidden) * hidden**-0.5, config.rms_norm_eps),
            load.linear({f"{router}.proj": count}, hidden, quantize=False),
            Routing(top_k, renormalize=True, expert_scales=scales),
            config.load_norm(load, f"{block}.pre_feedforward_layernorm_2"),
            load_experts(load, config, f"{block}.experts", count, width),
            config.load_norm(load, f"{block}.post_feedforward_layernorm_2"),
            config.load_norm(load, f"{block}.post_feedforward_layernorm_1"),
        )

    def _load_input(self, load: Loader, block: str, layer: int) -> _LayerInput | None:
        """The table and the projection are stored for all layers at once, side by side."""
        config, hidden, root = self.config, self.hidden_size, block.partition("layers.")[0]
        if not (size := config.hidden_size_per_layer_input):
            return None
        shape = config.vocab_size_per_layer_input, self.layers * size
        own, embed = slice(layer * size, (layer + 1) * size), partial(load.shard.embed, self.ops)
        table = load.table(f"{root}embed_tokens_per_layer", shape, own)
        projection = {f"{root}per_layer_model_projection": shape[1]}
        norm = config.load_norm(load, f"{root}per_layer_projection_norm", size)
        gate, then = {f"{block}.per_layer_input_gate": size}, activation(config.hidden_act)
        # The sum of the two parts is divided by sqrt(2). The projection is divided by
        # sqrt(hidden) before its norm, which is the same as a larger epsilon.
        return _LayerInput(
            self.inputs,
            partial(embed, table, shape[0], scale=rounded_root(size, self.ops) * 2**-0.5),
            load.linear(projection, hidden, rows=torch.arange(own.start, own.stop)),
            Norm(norm.weight * 2**-0.5, norm.eps * hidden),
            load.linear(gate, hidden, activation=then),
            load.linear({f"{block}.per_layer_projection": hidden}, size),
            config.load_norm(load, f"{block}.post_per_layer_input_norm"),
        )
