"""Quantized checkpoints as published. Each format unpacks into `Quantized`, rounding nothing."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

from surefoot.backends.weights import Quantized
from surefoot.checkpoints.checkpoint import Checkpoint
from surefoot.checkpoints.files import printable, read_json
from surefoot.checkpoints.formats.awq import Awq
from surefoot.checkpoints.formats.compressed_tensors import CompressedTensors
from surefoot.checkpoints.formats.fp8 import Fp8
from surefoot.checkpoints.formats.gptq import Gptq
from surefoot.checkpoints.formats.marlin import Marlin
from surefoot.checkpoints.formats.modelopt import ModelOpt
from surefoot.checkpoints.formats.module import Module
from surefoot.checkpoints.formats.mxfp4 import Mxfp4
from surefoot.checkpoints.tensors import Tensors
from surefoot.core.errors import CheckpointError


class Format(Protocol):
    """Made from a checkpoint's settings. It raises a ValueError if it cannot honour them."""

    @property
    def bits(self) -> int: ...

    def unpack(self, module: Module) -> Quantized | None:
        """None if the module was left in floats."""


_FORMATS: dict[str, Callable[[dict[str, Any]], Format]] = {
    "gptq": Gptq,
    "marlin": Marlin,
    "awq": Awq,
    "compressed-tensors": CompressedTensors,
    "fp8": Fp8,
    "modelopt": ModelOpt,
    "mxfp4": Mxfp4,
}

# Where exporters keep their settings if not in config.json, and the method that each file implies.
_SETTINGS_FILES = {
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
    "hf_quant_config.json": "modelopt",
}


def declared_format(checkpoint: Checkpoint) -> Format | None:
    """The format that config.json names, which is known before any weight is downloaded."""
    for config in (checkpoint.config, checkpoint.text_config):
        if settings := config.get("quantization_config") or config.get("compression_config"):
            return _open(settings, checkpoint.config_path)
    return None


def undeclared_format(checkpoint: Checkpoint, tensors: Tensors) -> Format | None:
    """The format of quantized tensors whose settings are in a file of their own."""
    endings = (".qweight", ".B", ".weight_scale")
    quantized = min((name for name in tensors.unread if name.endswith(endings)), default=None)
    if quantized is None:
        return None
    path = checkpoint.files.first(*_SETTINGS_FILES)
    if path is None:
        raise tensors.error(
            quantized,
            "is quantized, but there is no quantization_config in config.json, "
            f"and none of {', '.join(_SETTINGS_FILES)}",
        )
    return _open(read_json(path), path, _SETTINGS_FILES[path.name])


def _open(settings: Any, path: Path, usual_method: str | None = None) -> Format:
    if not isinstance(settings, dict):
        raise CheckpointError(f"{path}: quantization_config must be an object.")
    method = _method(settings) or usual_method
    if method not in _FORMATS:
        problem = (
            f"the quantization method {method!r} is not supported"
            if method
            else "quantization_config names no quant_method"
        )
        raise CheckpointError(
            f"{path}: {problem}. Use a checkpoint in one of these formats: {', '.join(_FORMATS)}; "
            "or a float one, with --quantization."
        )
    try:
        return _FORMATS[method](settings)
    except ValueError as error:
        raise CheckpointError(
            f"{path}: unsupported {method} settings: {printable(error)}."
        ) from error


def _method(settings: dict[str, Any]) -> str | None:
    layout = settings.get("checkpoint_format") or settings.get("format")
    method = str(settings.get("quant_method") or "").lower()
    if method in ("", "gptq") and (layout == "marlin" or settings.get("is_marlin_format")):
        return "marlin"
    if method.startswith("modelopt") or (not method and "quant_algo" in settings):
        return "modelopt"
    if method:
        return method
    if "w_bit" in settings or "zero_point" in settings:
        return "awq"
    return "gptq" if "desc_act" in settings or "sym" in settings else None
