"""Undoes what llama.cpp's converter does to tensors: it fuses, stacks, permutes and shifts them."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from surefoot.checkpoints.gguf.header import Header, Stored
from surefoot.checkpoints.gguf.names import original_name, split_name
from surefoot.checkpoints.region import Region, Selection, compact, within

Json = dict[str, Any]


@dataclass(frozen=True)
class View:
    """A tensor as transformers has it: a region of a stored one, seen as `[rows, last axis]`."""

    stored: Stored
    shape: tuple[int, ...]
    region: Region
    then: Callable[[Tensor], Tensor] | None = None  # With this, it can be read only as floats.
    transposed: bool = False  # In floats, GPT-2's matrices are `[inputs, outputs]`.
    scale: Stored | None = None  # A factor for the matrix, or for each expert's.

    @classmethod
    def whole(cls, stored: Stored) -> "View":
        region = Region.whole(math.prod(stored.shape[:-1]), stored.shape[-1])
        return cls(stored, stored.shape, region)

    def take(self, outputs: Tensor, size: int) -> "View":
        """These entries of the first axis, which must have `size` of them."""
        if self.shape[0] != size or len(self.shape) > 2:
            raise self.stored.error(
                f"has shape {list(self.shape)}, which does not fit the metadata"
            )
        rows, columns = self.region
        if len(self.shape) == 1:
            region = Region(rows, within(columns, outputs))
        else:
            region = Region(within(rows, outputs), columns)
        return replace(self, shape=(len(outputs), *self.shape[1:]), region=region)

    def split(self, sizes: dict[str, int]) -> dict[str, "View"]:
        total = sum(sizes.values())
        parts = torch.arange(total).split(list(sizes.values()))
        return {name: self.take(part, total) for name, part in zip(sizes, parts, strict=True)}

    def unstacked(self) -> Iterator["View"]:
        height = math.prod(self.shape[1:-1])
        for first in range(0, self.shape[0] * height, height):
            rows: Selection = slice(first, first + height)
            yield replace(self, shape=self.shape[1:], region=self.region._replace(rows=rows))


Layer = dict[str, View]  # By the names within a layer, such as `attn_q.weight`.


def views(header: Header, config: Json) -> dict[str, View]:
    """All tensors by their names in transformers. `config` is what the file itself describes."""
    layers: dict[int | None, Layer] = {}
    for name, stored in header.tensors.items():
        index, part = split_name(name)
        if not name.startswith(("rope_freqs.", "rope_factors_")):  # They are in the config.
            layers.setdefault(index, {})[part] = View.whole(stored)

    named = {}
    for index, layer in layers.items():
        steps = _STEPS.get(header.architecture, (_split_qkv,))
        for step in (_attach_scales, _unstack_experts, *steps):
            step(layer, config)
        for part, view in layer.items():
            name = part if index is None else f"blk.{index}.{part}"
            named[original_name(header.architecture, config["num_hidden_layers"], name)] = view
    return named


def _each(layer: Layer, stem: str) -> Iterator[tuple[str, str]]:
    """The name and the ending of a module's weight and bias, as far as it has them."""
    return ((stem + end, end) for end in (".weight", ".bias") if stem + end in layer)


def _take(layer: Layer, stem: str, order: Tensor) -> None:
    for name in [stem] if stem in layer else [name for name, _ in _each(layer, stem)]:
        layer[name] = layer[name].take(order, len(order))


def _split(layer: Layer, stem: str, sizes: dict[str, int]) -> None:
    for name, ending in _each(layer, stem):
        layer.update({part + ending: view for part, view in layer.pop(name).split(sizes).items()})


def _change(layer: Layer, name: str, **changes: Any) -> None:
    if name in layer:
        layer[name] = replace(layer[name], **changes)


def _swapped(first: int, second: int, size: int = 1, count: int = 1) -> Tensor:
    """The indices that turn `[count, first, second, size]` into `[count, second, first, size]`."""
    stored = torch.arange(count * first * second * size).view(count, first, second, size)
    return stored.transpose(1, 2).flatten()


def _attach_scales(layer: Layer, config: Json) -> None:
    """NVFP4 has one more scale for each matrix. Gemma 4 has parameters that are named alike."""
    own = ("ffn_gate_inp.scale", "ffn_down_exps.scale") if config.get("enable_moe_block") else ()
    for name in list(layer):
        weight = name.removesuffix(".scale") + ".weight"
        if weight in layer and name not in own:
            _change(layer, weight, scale=layer.pop(name).stored)


def _unstack_experts(layer: Layer, config: Json) -> None:
    for part in ("gate", "up", "gate_up", "down"):
        for name, ending in _each(layer, f"ffn_{part}_exps"):
            for expert, view in enumerate(layer.pop(name).unstacked()):
                layer[stem := f"ffn_{part}_exps.{expert}{ending}"] = view
                if part == "gate_up":
                    halves = (f"ffn_{half}_exps.{expert}" for half in ("gate", "up"))
                    sizes = dict.fromkeys(halves, view.shape[0] // 2)
                    _split(layer, stem.removesuffix(ending), sizes)


def _split_qkv(layer: Layer, config: Json) -> None:
    """The converter fuses them on request."""
    if "attn_qkv.weight" not in layer or "attn_output.weight" not in layer:
        return
    queries = layer["attn_output.weight"].shape[-1]
    if "linear_num_key_heads" in config:  # Qwen3.5's come with an output gate.
        queries *= 2
    keys = max(layer["attn_qkv.weight"].shape[0] - queries, 0) // 2
    _split(layer, "attn_qkv", {"attn_q": queries, "attn_k": keys, "attn_v": keys})


def _sort_rope_pairs(layer: Layer, config: Json) -> None:
    """llama.cpp rotates a head's neighbouring dimensions, and transformers its two halves."""
    for stem, heads in (("attn_q", "num_attention_heads"), ("attn_k", "num_key_value_heads")):
        _take(layer, stem, _swapped(config["head_dim"] // 2, 2, count=config[heads]))


def _centre_norms(layer: Layer, config: Json) -> None:
    """These families multiply by 1 + w, which is what the file holds."""
    for name in layer:
        if name.endswith("norm.weight") and name != "ssm_norm.weight":
            _change(layer, name, then=lambda stored: stored - 1)


def _muse_glimmer(layer: Layer, config: Json) -> None:
    if "attn_norm.weight" in layer:  # The final norm multiplies by w.
        _centre_norms(layer, config)
    for name, value in (("attn_q_norm", config["qk_scale_factor"]), ("attn_k_norm", 1)):
        norm = layer.get(name := f"{name}.weight")
        if norm and (norm.stored.floats() == value).all():  # Made up by the converter.
            del layer[name]


def _recurrent(layer: Layer, config: Json) -> None:
    for name in ("ssm_a", "ssm_d", "ssm_norm.weight"):
        if name in layer:
            _change(layer, name, shape=(math.prod(layer[name].shape),))
    _change(layer, "ssm_a", then=lambda decay: decay.double().neg().log().float())
    for name in ("ssm_conv1d.weight", "shortconv.conv.weight"):
        if name in layer:
            _change(layer, name, shape=(layer[name].shape[0], 1, layer[name].shape[-1]))


def _delta_net(layer: Layer, config: Json) -> None:
    """Leaves four inputs, however they are fused: qkv, z (`attn_gate`), b and a."""
    heads, key_heads = config["linear_num_value_heads"], config["linear_num_key_heads"]
    keys, values = (
        key_heads * config["linear_key_head_dim"],
        heads * config["linear_value_head_dim"],
    )
    for stem, widths in (("ssm_in", [keys, keys, values, values]), ("ssm_ba", [heads, heads])):
        # Qwen3-Next's own hold all parts for one key head at a time.
        rows = torch.arange(sum(widths)).view(key_heads, -1)
        parts = rows.split([width // key_heads for width in widths], dim=1)
        _take(layer, stem, torch.cat([part.flatten() for part in parts]))
    for stem in ("ssm_in", "attn_qkv_gate"):
        _split(layer, stem, {"attn_qkv": 2 * keys + values, "attn_gate": values})
    for stem in ("ssm_ba", "ssm_beta_alpha"):
        _split(layer, stem, {"ssm_beta": heads, "ssm_alpha": heads})
    if gate := layer.get(name := "ffn_gate_inp_shexp.weight"):
        _change(layer, name, shape=(1, gate.shape[-1]))


def _group_value_heads(layer: Layer, config: Json) -> None:
    """In the file, neighbouring value heads belong to different key heads."""
    if "ssm_out.weight" not in layer:
        return
    key_heads = config["linear_num_key_heads"]
    shape = config["linear_num_value_heads"] // key_heads, key_heads
    heads, values = _swapped(*shape), _swapped(*shape, config["linear_value_head_dim"])
    keys = torch.arange(2 * key_heads * config["linear_key_head_dim"])
    for stem in ("ssm_a", "ssm_dt", "ssm_alpha", "ssm_beta"):
        _take(layer, stem, heads)
    for stem in ("attn_qkv", "ssm_conv1d"):
        _take(layer, stem, torch.cat([keys, len(keys) + values]))
    _take(layer, "attn_gate", values)
    out = layer["ssm_out.weight"]
    if out.shape[-1] == len(values):  # Or else it is refused when it is read.
        _change(layer, "ssm_out.weight", region=out.region._replace(columns=compact(values)))


def _join_latent_maps(layer: Layer, config: Json) -> None:
    """The file has each head's key matrix, transposed, and its value matrix in two tensors."""
    if "attn_k_b.weight" not in layer or "attn_v_b.weight" not in layer:
        return
    keys, values = layer.pop("attn_k_b.weight"), layer.pop("attn_v_b.weight").stored
    if len(keys.shape) != 3 or keys.shape[:2] != values.shape[::2]:
        raise values.error(f"has shape {list(values.shape)}, which does not fit attn_k_b")
    heads, rank, size = keys.shape

    def join(stored: Tensor) -> Tensor:
        return torch.cat([stored.view(keys.shape).mT, torch.from_numpy(values.floats())], dim=1)

    shape = heads * (size + values.shape[1]), rank
    layer["attn_kv_b.weight"] = replace(keys, shape=shape, then=join)


def _gpt2(layer: Layer, config: Json) -> None:
    for stem in ("attn_qkv", "attn_output", "ffn_up", "ffn_down"):
        _change(layer, f"{stem}.weight", transposed=True)


def _gpt_neox(layer: Layer, config: Json) -> None:
    """transformers has q, k and v for one head at a time."""
    _take(layer, "attn_qkv", _swapped(3, config["num_attention_heads"], config["head_dim"]))


def _bert(layer: Layer, config: Json) -> None:
    """The quantizer drops a first axis of size 1."""
    shape = config["type_vocab_size"], config["hidden_size"]
    if shape[0] == 1:
        _change(layer, "token_types.weight", shape=shape)


_LLAMA = _split_qkv, _sort_rope_pairs
_QWEN3_5 = _split_qkv, _centre_norms, _delta_net, _group_value_heads, _recurrent
_STEPS: dict[str, Sequence[Callable[[Layer, Json], None]]] = {
    "llama": _LLAMA,
    "smollm3": _LLAMA,
    "granitemoe": _LLAMA,
    "muse-glimmer": (*_LLAMA, _muse_glimmer),
    "nemotron_h": (*_LLAMA, _recurrent),
    "nemotron_h_moe": (*_LLAMA, _recurrent),
    "qwen3next": (_split_qkv, _centre_norms, _delta_net, _recurrent),
    "qwen35": _QWEN3_5,
    "qwen35moe": _QWEN3_5,
    "lfm2": (_split_qkv, _recurrent),
    "deepseek2": (_join_latent_maps,),
    "gemma3": (_split_qkv, _centre_norms),
    "phi3": (),
    "gpt2": (_gpt2,),
    "gptneox": (_gpt_neox,),
    "bert": (_split_qkv, _bert),
}
