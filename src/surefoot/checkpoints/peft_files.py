"""Reads the files of a LoRA adapter, as PEFT writes them. It needs no torch."""

import re
from hashlib import sha256
from pathlib import Path
from typing import Any

import msgspec

from surefoot.checkpoints.checkpoint import open_files
from surefoot.checkpoints.files import check_file_type, printable, read_json, unreadable
from surefoot.core.adapters import AdapterFiles, LoraSettings
from surefoot.core.errors import CheckpointError

_CONFIG = "adapter_config.json"
_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_MAX_BYTES = 1 << 32  # Of a value in a message between processes.
MERGE = "Merge the adapter into its base model instead"

# With any of these, an adapter is more than `weight + scale * B @ A`.
_VARIANTS = (
    *("use_dora", "lora_bias", "use_qalora", "use_bdlora", "arrow_config", "kasa_config"),
    *("alora_invocation_tokens", "layer_replication", "trainable_token_indices"),
)
_CHANGE_THE_BASE = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")


def read_adapter(name: str, download_dir: str | None = None) -> AdapterFiles:
    """`name` is a folder, or a repository on the hub."""
    files = open_files(name, None, download_dir, required=(_CONFIG,))
    if (config := files.first(_CONFIG)) is None:
        nested = min(files.folder.glob(f"*/{_CONFIG}"), default=None)
        hint = f" Did you mean {nested.parent}?" if nested else ""
        raise CheckpointError(f"{files.name} has no {_CONFIG}.{hint}")
    settings = _settings(read_json(config), config)
    if (path := files.first(*_WEIGHTS)) is None:
        raise CheckpointError(f"{files.name} has no weights: none of {', '.join(_WEIGHTS)}.")
    check_file_type(path)
    try:
        if path.stat().st_size >= _MAX_BYTES:
            raise CheckpointError(f"{path} has 4 GiB or more, which is too large. {MERGE}.")
        weights = path.read_bytes()
    except OSError as error:
        raise unreadable(path, error) from error
    digest = sha256(msgspec.json.encode(settings))
    digest.update(weights)
    return AdapterFiles(digest.hexdigest()[:32], printable(path), settings, weights)


def _settings(config: dict[str, Any], path: Path) -> LoraSettings:
    if str(kind := config.get("peft_type") or "LORA").upper() != "LORA":
        raise CheckpointError(f"{path}: peft_type is {printable(kind)}, but only LORA is served.")
    for key in filter(config.get, _VARIANTS):
        raise CheckpointError(f"{path}: {key} is not supported. {MERGE}.")
    if config.get("bias") not in (None, "none"):
        raise CheckpointError(f"{path}: a bias other than none is not supported. {MERGE}.")
    if (method := str(config.get("init_lora_weights")).lower()).startswith(_CHANGE_THE_BASE):
        raise CheckpointError(
            f"{path}: init_lora_weights = {printable(method)} changes the base model's weights. "
            "Save the adapter with path_initial_model_for_weight_conversion, or merge it."
        )
    try:
        settings = msgspec.convert(config, LoraSettings, strict=False)
        for pattern in (*(settings.rank_pattern or ()), *(settings.alpha_pattern or ())):
            re.compile(f"({pattern})")
    except re.error as error:
        raise CheckpointError(f"{path}: {pattern!r} is not a pattern: {error}.") from error
    except ValueError as error:
        raise CheckpointError(f"{path}: {printable(error)}.") from error
    return settings
