"""Applies `--hf-overrides` to the contents of a config.json."""

from typing import Any

Json = dict[str, Any]

# An override with one of these keys describes another kind of thing, so it is not merged.
_TYPE_KEYS = {"rope_type", "type", "quant_method"}
# Rope settings that old configs have at the top level, and new ones inside `rope_parameters`.
_ROPE_BASICS = ("rope_theta", "partial_rotary_factor")
_ROPE_OBJECTS = ("rope_parameters", "rope_scaling")


def apply_overrides(config: Json, overrides: Json) -> Json:
    """Top-level overrides also reach a multimodal model's `text_config`, which is what we read."""
    own = {key: value for key, value in overrides.items() if key != "text_config"}
    result = _merge(_respell_rope(config, own), own)
    nested, for_text = config.get("text_config"), overrides.get("text_config") or {}
    if isinstance(nested, dict) and isinstance(for_text, dict):
        result["text_config"] = apply_overrides(nested, own | for_text)
    elif for_text:
        result["text_config"] = for_text
    return result


def _merge(stored: Json, overrides: Json) -> Json:
    merged = stored | overrides
    for key, value in overrides.items():
        both_objects = isinstance(value, dict) and isinstance(stored.get(key), dict)
        if both_objects and not _TYPE_KEYS & value.keys():
            merged[key] = _merge(stored[key], value)
    return merged


def _respell_rope(config: Json, overrides: Json) -> Json:
    """Move the stored rope settings to the keys that the overrides use, or they could win."""
    if not overrides.keys() & {*_ROPE_BASICS, *_ROPE_OBJECTS}:
        return config
    stored = [config[key] for key in _ROPE_OBJECTS if config.get(key)]
    if not all(isinstance(rope, dict) and not _by_layer_type(rope) for rope in stored):
        return config
    basics = {key: rope[key] for rope in stored for key in _ROPE_BASICS if rope.get(key)}
    scaling = {k: v for k, v in stored[-1].items() if k not in _ROPE_BASICS} if stored else None
    key = "rope_parameters" if "rope_parameters" in overrides else "rope_scaling"
    return config | basics | dict.fromkeys(_ROPE_OBJECTS) | {key: scaling}


def _by_layer_type(rope: Json) -> bool:
    return any(isinstance(value, dict) for value in rope.values())
