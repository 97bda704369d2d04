"""Loads what the front needs of a model: its tokenizer, its template and its sampling defaults."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from surefoot.checkpoints import Checkpoint, open_checkpoint, open_target, open_tokenizer_folder
from surefoot.checkpoints.files import read_json
from surefoot.core.config import EngineConfig
from surefoot.core.errors import CheckpointError, ConfigError, InvalidRequest
from surefoot.frontend.requests.params import SamplingParams
from surefoot.frontend.text.markers import HARMONY_CHANNEL, HARMONY_ENDINGS
from surefoot.frontend.text.template import read_template
from surefoot.frontend.text.tokenizer import Tokenizer, load_tokenizer

logger = logging.getLogger(__name__)

# Keys of generation_config.json, and the parameters that they are defaults for.
_DEFAULTS = {
    "temperature": "temperature",
    "top_p": "top_p",
    "top_k": "top_k",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
    "presence_penalty": "presence_penalty",
    "frequency_penalty": "frequency_penalty",
    "max_new_tokens": "max_tokens",
}


@dataclass(frozen=True)
class ModelTexts:
    tokenizer: Tokenizer
    eos_token_ids: frozenset[int]
    sampling_defaults: dict[str, Any]


def load_texts(config: EngineConfig) -> ModelTexts:
    template = read_template(config.chat_template) if config.chat_template else None
    checkpoint = open_target(config)
    defaults = _sampling_defaults(config, checkpoint)

    name = config.tokenizer or config.model
    if name == config.model and not config.tokenizer_revision:
        folder = checkpoint.tokenizer_folder()
    else:
        folder = open_tokenizer_folder(name, config.tokenizer_revision, config.download_dir)
    tokenizer = load_tokenizer(folder, name)
    if template:
        tokenizer.hf.chat_template = template
    elif not tokenizer.chat_template and (folder / "chat_template.json").is_file():
        tokenizer.hf.chat_template = read_template(str(folder / "chat_template.json"))
    if config.plain_special_tokens:
        tokenizer.keep_special_tokens_plain()
    if config.speculation and config.speculative_model:
        _check_draft(config.speculative_model, config, tokenizer)

    eos = {*checkpoint.eos_token_ids, tokenizer.hf.eos_token_id}
    if HARMONY_CHANNEL in tokenizer.added_tokens:  # A config.json alone names only the first.
        eos.update(map(tokenizer.added_tokens.get, HARMONY_ENDINGS))
    return ModelTexts(tokenizer, frozenset(eos - {None}), defaults)


def _sampling_defaults(config: EngineConfig, checkpoint: Checkpoint) -> dict[str, Any]:
    if config.generation_config == "auto":
        stored = checkpoint.generation_config
    elif config.generation_config == "none":
        stored = {}
    else:
        path = Path(config.generation_config).expanduser()
        stored = read_json(path / "generation_config.json" if path.is_dir() else path)

    defaults = {}
    for key, name in _DEFAULTS.items():
        if stored.get(key) is not None:
            try:
                SamplingParams(**{name: stored[key]})
                defaults[name] = stored[key]
            except InvalidRequest as error:
                logger.warning("Ignoring a value in generation_config.json: %s", error)

    for key, value in config.override_generation_config.items():
        if key not in _DEFAULTS and key not in _DEFAULTS.values():
            raise ConfigError(
                f"override_generation_config cannot set {key!r}, only {', '.join(_DEFAULTS)}."
            )
        defaults[_DEFAULTS.get(key, key)] = value
    defaults = {name: value for name, value in defaults.items() if value is not None}
    try:
        SamplingParams(**defaults)
    except InvalidRequest as error:
        raise ConfigError(f"In override_generation_config, {error}") from None
    return defaults


def _check_draft(name: str, config: EngineConfig, tokenizer: Tokenizer) -> None:
    draft = open_checkpoint(name, config.speculative_revision, config.download_dir)
    try:
        folder = draft.tokenizer_folder()
    except CheckpointError:
        logger.info("The draft %s has no tokenizer; taking it to share the target's.", name)
        return
    ours, theirs = tokenizer, load_tokenizer(folder, name)
    # Siblings often differ in their added tokens, which only costs a few guesses.
    added = {*ours.added_tokens.values(), *theirs.added_tokens.values()}
    expected, found = ours.vocabulary(), theirs.vocabulary()
    for id in sorted((expected.keys() | found.keys()) - added):
        if expected.get(id) != found.get(id):
            raise ConfigError(
                f"The draft {name} has another tokenizer than {config.model}: its token {id} is "
                f"{found.get(id)!r}, not {expected.get(id)!r}. Choose a draft of the same family."
            )
