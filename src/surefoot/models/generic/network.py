"""transformers' modules for a checkpoint. Only classes of the installed library are ever built."""

import json
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.models.auto import modeling_auto

_GENERATORS = (
    modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)
# The loader reads the first. The others can name code on the hub.
_DROPPED_KEYS = ("quantization_config", "auto_map", "_implementation", "_implementation_internal")


class Unservable(Exception):
    """Its message is a clause that gives the cause."""


def class_name(model_type: object, architectures: list[str]) -> str | None:
    """The class that generates text for this config, if transformers has one."""
    known = (names.get(str(model_type)) for names in _GENERATORS)
    return next((n for n in known if n and (n in architectures or not architectures)), None)


def parse_settings(settings: dict[str, Any]) -> Any:
    def cleaned(entries: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in entries.items() if not key.endswith(_DROPPED_KEYS)}

    own = json.loads(json.dumps(settings), object_hook=cleaned)
    return transformers.CONFIG_MAPPING[own["model_type"]].from_dict(own)


def build(name: str, settings: dict[str, Any], max_model_len: int) -> Any:
    """Buffers get their initial values. Parameters get random ones, which take no memory."""
    config, kind = parse_settings(settings), getattr(transformers, name)
    if config.is_encoder_decoder:
        raise Unservable("it has an encoder")
    decoder_kind = transformers.MODEL_MAPPING.get(type(config.get_text_config()), kind)
    if not hasattr(sys.modules[decoder_kind.__module__], "ALL_ATTENTION_FUNCTIONS"):
        raise Unservable(
            "it has no attention that goes through transformers' attention interface, as is usual "
            "with recurrent layers, ALiBi and older models"
        )
    with torch.device("meta"):
        network = kind._from_config(
            config, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
        ).eval()
    for path, module in text_modules(network):
        if isinstance(module, nn.Conv1d):
            raise Unservable(f"it has recurrent or convolutional layers, such as {path}")
        if any(short_contexts(module)):
            _fix_frequencies(module, max_model_len)

    for buffer in network.buffers():
        fill(buffer, torch.zeros_like(buffer, device="cpu"))
    for module in network.modules():
        module._is_hf_initialized = not module._buffers
    network.initialize_weights()
    generator = torch.Generator().manual_seed(0)
    for parameter in network.parameters():
        # With strides of 1, a matrix needs only as many values as its height and width together.
        values = torch.randn(sum(parameter.shape) + 1, generator=generator)
        values = values * parameter.shape[-1] ** -0.5 if parameter.ndim > 1 else 1 + values / 4
        fill(parameter, values.as_strided(parameter.shape, [1] * parameter.ndim))
    return network


def fill(tensor: Tensor, values: Tensor) -> None:
    """Give a parameter or buffer other values, on their device. Tied weights stay tied."""
    values = values.to(tensor.dtype).detach()
    is_parameter = isinstance(tensor, nn.Parameter)
    torch.utils.swap_tensors(tensor, nn.Parameter(values, False) if is_parameter else values)


def spoil(weight: Tensor, device: torch.device) -> None:
    """For a weight that the backend holds. Any use of it that we do not catch then shows."""
    fill(weight, torch.tensor(torch.nan, dtype=weight.dtype, device=device).expand(weight.shape))


@dataclass(frozen=True)
class Halves:
    """A network, cut where the engine picks the rows that need logits. Inputs are columns."""

    whole: Any
    body: Any  # The module that turns tokens into final states,
    result_type: Any  # and the type in which it returns them.

    def states(self, tokens: Tensor, positions: Tensor) -> Tensor:
        # Without a mask, transformers would wait for the device to look for packed sequences.
        inputs = {"position_ids": positions, "attention_mask": torch.ones_like(tokens)}
        result: Tensor = self.body(input_ids=tokens, **inputs, use_cache=False)[0]
        return result

    def logits(self, states: Tensor) -> Tensor:
        """Runs the whole with its body cut out, since many models scale or cap their logits."""
        tokens = states.new_zeros(len(states), 1, dtype=torch.int64)
        self.body.forward = lambda *args, **kwargs: self.result_type(last_hidden_state=states)
        try:
            result: Tensor = self.whole(input_ids=tokens, use_cache=False).logits
        finally:
            del self.body.forward
        return result

    def logit_scale_and_cap(self) -> tuple[float, float | None]:
        """Measured, since each model has its own keys for them. Other forms count as neither."""
        layer, inputs = self.whole.get_output_embeddings(), torch.tensor([1e-3, 1, 1e9])
        tokens, width = layer.weight.shape
        layer.forward = lambda x: x[..., :1].repeat(1, 1, tokens)
        try:
            logits = self.logits(inputs[:, None, None].repeat(1, 1, width))[:, 0]
        finally:
            del layer.forward
        scale, limit = float(logits[0, 0] / inputs[0]), float(logits[2, 0])
        cap = limit if limit < 1e8 * scale else None
        fitted = cap * torch.tanh(inputs * scale / cap) if cap else inputs * scale
        fits = torch.allclose(logits, fitted[:, None], rtol=1e-3)
        return (scale, cap) if fits else (1.0, None)


def text_decoder(network: Any) -> nn.Module:
    decoder: nn.Module = network.get_decoder()  # It goes by names, and may find an output layer.
    return decoder if isinstance(decoder, PreTrainedModel) else network


def text_modules(network: Any) -> Iterator[tuple[str, Any]]:
    """All modules but those of the encoders for images and sound."""
    decoder = text_decoder(network)
    towers: list[str] = []
    for path, module in network.named_modules():
        if any(f"{path}.".startswith(tower) for tower in towers):
            continue
        if isinstance(module, PreTrainedModel) and not (
            decoder in module.modules() or module in decoder.modules()
        ):
            towers.append(f"{path}.")
        else:
            yield path, module


def short_contexts(module: Any) -> Iterator[tuple[str, int]]:
    """For a rope whose frequencies change: its type, and the length past which they do."""
    types = getattr(module, "rope_type", {})  # One, or one for each type of layer.
    for layer_type, rope_type in types.items() if isinstance(types, dict) else [(None, types)]:
        if rope_type == "longrope":
            settings = module.config.rope_parameters
            yield rope_type, settings.get(layer_type, settings)["original_max_position_embeddings"]
        elif "dynamic" in str(rope_type):
            yield rope_type, module.config.max_position_embeddings


def _fix_frequencies(rope: nn.Module, max_model_len: int) -> None:
    """These kinds of rope choose their frequencies by a pass's last position, which a KV cache
    cannot follow. So each call gets one more position, the last of the context."""

    def extended(value: Any) -> Any:
        if isinstance(value, Tensor) and value.dtype == torch.int64:
            return nn.functional.pad(value, (0, 1), value=max_model_len - 1)
        return value

    def before(module: nn.Module, args: Any, kwargs: Any) -> Any:
        return tuple(map(extended, args)), {key: extended(value) for key, value in kwargs.items()}

    def after(module: nn.Module, args: Any, tables: Any) -> Any:
        return tables[:, :-1] if isinstance(tables, Tensor) else tuple(t[:, :-1] for t in tables)

    rope.register_forward_pre_hook(before, with_kwargs=True)
    rope.register_forward_hook(after)
