"""Loads a checkpoint into a network: matrices into the backend, and the rest as torch's tensors."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, dot_natural_key, rename_source_key

from surefoot.backends.ops import Activation, Experts, Matrix
from surefoot.models.generic.check import Findings
from surefoot.models.generic.network import Unservable, fill, spoil, text_modules
from surefoot.models.generic.substitutes import Linear, Parts
from surefoot.models.layers.projections import JoinedExperts
from surefoot.models.loader import Loader
from surefoot.models.shard import WHOLE

_PACKED = re.compile(r"\.(qweight|weight_packed|B)$")  # A quantized module's `.weight`.
_STACKING = (["MergeModulelist"], ["MergeModulelist", "Concatenate"])
_LEAST_OUTPUTS = 32  # A matrix with fewer gives gates, and is not worth quantizing.


class StoredNames:
    """Where a checkpoint has each of a network's tensors, by transformers' rules for renaming."""

    def __init__(self, network: Any, load: Loader) -> None:
        self._state = network.state_dict(keep_vars=True)
        rules = get_model_conversion_mapping(network)
        converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        renamings: Any = [rule for rule in rules if rule not in converters]
        by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
        self._plain: dict[str, str] = {}
        self._stacked: dict[str, dict[int, list[str]]] = defaultdict(lambda: defaultdict(list))
        texts = {path for path, _ in text_modules(network)}
        unwanted = network._keys_to_ignore_on_load_unexpected or ()

        for stored in sorted(load.names(), key=dot_natural_key):
            key = _PACKED.sub(".weight", stored)
            name, pattern = rename_source_key(
                key, renamings, converters, network.base_model_prefix, self._state
            )
            if name not in self._state and key in self._state:
                name, pattern = key, None
            if name not in self._state:
                if any(re.search(each, name) for each in unwanted):
                    load.ignore(stored)
            elif name.rpartition(".")[0] not in texts:
                load.ignore(stored)
            elif pattern is None:
                self._plain[name] = key
            elif [type(step).__name__ for step in by_pattern[pattern].operations] in _STACKING:
                self._stacked[name][by_pattern[pattern].source_patterns.index(pattern)].append(key)
            else:
                raise Unservable(f"transformers rearranges {stored} as it loads, which we cannot")

    def tensor(self, tensor: Tensor) -> str:
        """A tied tensor has several names, of which any may be stored."""
        names = [name for name, each in self._state.items() if each is tensor]
        return next((self._plain[name] for name in names if name in self._plain), names[0])

    def buffer(self, buffer: Tensor) -> str | None:
        """None for one that is computed, as rope's frequencies are."""
        stored = (key for name, key in self._plain.items() if self._state[name] is buffer)
        return next(stored, None)

    def module(self, name: str) -> str:
        return self._plain.get(f"{name}.weight", f"{name}.weight").removesuffix(".weight")

    def experts(self, name: str) -> list[tuple[str, ...]]:
        """The modules that make each expert's matrix. Empty if the experts are stored as one."""
        parts = [keys for _, keys in sorted(self._stacked[name].items())]
        return [tuple(k.removesuffix(".weight") for k in keys) for keys in zip(*parts, strict=True)]


def load_tables(network: Any, names: StoredNames, load: Loader) -> tuple[Matrix, Matrix]:
    paths = {module: path for path, module in network.named_modules()}
    embedding, head = network.get_input_embeddings(), network.get_output_embeddings()
    if head is None or head.weight.shape != embedding.weight.shape:
        raise Unservable("its output layer and its embedding differ in shape")
    modules = names.module(paths[embedding]), names.module(paths[head])
    return load.embedding_and_head(*modules, head.weight.shape, head.weight is embedding.weight)


def load_parts(
    found: Findings, names: StoredNames, load: Loader, layers: Sequence[nn.Module]
) -> Parts:
    """Everything but the tables, and but those of `layers` that other stages hold."""
    network, device = found.network, load.backend.device
    table = network.get_input_embeddings().weight
    attentions = found.attentions[load.stage.first : load.stage.end]
    parts = Parts(load.backend, table, load.shard, attentions=attentions)
    absent = _skip_other_stages(network, names, load, layers)
    done = {table, network.get_output_embeddings().weight}
    for path, module in text_modules(network):
        if module in absent:
            continue
        if module in found.experts:
            parts.experts[module] = _load_experts(module, path, found.experts[module], names, load)
            continue
        for tensor in module.parameters(recurse=False):
            if tensor in done:
                continue
            done.add(tensor)
            if tensor in found.matrices:
                parts.linears[tensor] = _load_linear(tensor, found, names.tensor(tensor), load)
                if load.sites:
                    load.sites.alias(path, names.tensor(tensor).removesuffix(".weight"))
            else:
                fill(tensor, load.vector(names.tensor(tensor), *tensor.shape))
        for buffer in module.buffers(recurse=False):
            stored = names.buffer(buffer)
            fill(buffer, load.vector(stored, *buffer.shape) if stored else buffer.to(device))
    for weight in found.replaced():  # Some code moves its input to a weight's device.
        spoil(weight, device)
    return parts


def _skip_other_stages(
    network: Any, names: StoredNames, load: Loader, layers: Sequence[nn.Module]
) -> set[nn.Module]:
    """Returns the modules that only their layers have."""
    paths = {module: path for path, module in network.named_modules()}
    own: set[nn.Module] = set()
    for index, layer in enumerate(layers):
        if load.stage.holds(index):
            own.update(layer.modules())
        else:
            root, _, _ = names.tensor(next(layer.parameters())).partition(f".{index}.")
            load.ignore(paths[layer], f"{root}.{index}")
    return {module for layer in layers for module in layer.modules()} - own


def _load_linear(weight: Tensor, found: Findings, name: str, load: Loader) -> Linear:
    """Routers and gates are neither quantized nor split."""
    transposed = found.matrices[weight]
    outputs, inputs = weight.shape[::-1] if transposed else weight.shape
    if not name.endswith(".weight"):
        raise Unservable(f"it multiplies by {name}, which is not the weight of a module")
    is_router = any(outputs == len(module.down_proj) for module in found.experts)
    large = outputs >= _LEAST_OUTPUTS and not is_router
    cut = (load.shard if large and outputs >= load.shard.size else WHOLE).cut(outputs)
    parts = {name.removesuffix(".weight"): outputs}
    how: Any = {"quantize": large, "adaptable": found.by_token.get(weight, False)}
    matrix = load.linear(parts, inputs, transposed=transposed, rows=cut.indices, **how)
    return Linear(matrix, outputs, cut)


def _load_experts(
    module: Any, path: str, activation: Activation, names: StoredNames, load: Loader
) -> JoinedExperts:
    def shape(name: str) -> tuple[int, int, int]:
        count, *sides = getattr(module, name).shape
        outputs, inputs = sides[::-1] if module.is_transposed else sides
        return count, outputs, inputs

    def matrices(name: str, **how: Any) -> list[Matrix]:
        (count, outputs, inputs), how["transposed"] = shape(name), module.is_transposed
        if not (experts := names.experts(f"{path}.{name}")):
            return load.stacked_linears(names.tensor(getattr(module, name)), shape(name), **how)
        if len(experts) != count:
            raise Unservable(f"{len(experts)} experts are stored for {path}, which has {count}")
        return [load.linear(dict.fromkeys(e, outputs // len(e)), inputs, **how) for e in experts]

    outputs, inner = map(load.shard.cut, shape("down_proj")[1:])
    up = "gate_up_proj" if module.has_gate else "up_proj"
    ups = matrices(up, activation=activation, gated=module.has_gate, rows=inner.indices)
    return JoinedExperts(Experts(ups, matrices("down_proj", rows=outputs.indices)), inner, outputs)
