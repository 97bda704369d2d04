"""Opens a model by its folder or hub name: reads its config, and finds its other files."""

import hashlib
import json
import os
import re
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import unquote

from surefoot.checkpoints.files import (
    Files,
    Folder,
    check_file_type,
    printable,
    read_json,
    unreadable,
)
from surefoot.checkpoints.gguf.finding import find_gguf
from surefoot.checkpoints.overrides import apply_overrides
from surefoot.checkpoints.pooler import read_pooler
from surefoot.core.config import EngineConfig, ModelImpl, Precision
from surefoot.core.errors import CheckpointError
from surefoot.core.pooling import Method, Pooler
from surefoot.system.ray_context import ray_context

_WEIGHTS = (
    "model.safetensors.index.json",
    "model.safetensors",
    "pytorch_model.bin.index.json",
    "pytorch_model.bin",
)
_GPTQ_SETTINGS = "quantize_config.json"
_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tekken.json", "vocab.txt")
_TOKENIZER_EXTRAS = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
)
_PAGE_URL = re.compile(
    r"(?:https?://)?(?:www\.)?(?:huggingface\.co|hf\.co)/(?P<name>[^/?#]+(?:/[^/?#]+)?)"
    r"(?:/(?:tree|blob|resolve|commit)/(?P<revision>refs/pr/\d+|[^/?#]+))?(?:[/?#].*)?"
)


class Checkpoint:
    model_impl: ModelImpl = "auto"  # Whose code is to run it.
    pooler: Pooler | None = None  # If it is to embed or classify.
    pooling_method: Method | None = None  # A GGUF file states its own.

    def __init__(self, files: Files, overrides: dict[str, Any]) -> None:
        self.files = files
        self.name = files.name
        self.revision = files.revision
        self.config_path, self.config = self._read_config()
        self._overrides = overrides
        if overrides:
            self.config = apply_overrides(self.config, overrides)
        generation, self.generation_config = self._read_generation_config()

        ids = _eos_token_ids(self.config, self.config_path)
        ids += _eos_token_ids(self.text_config, self.config_path)
        ids += _eos_token_ids(self.generation_config, generation)
        self._eos_token_ids = list(dict.fromkeys(ids))

    def _read_config(self) -> tuple[Path, dict[str, Any]]:
        path = _config_path(self.files)
        return path, read_json(path)

    def _read_generation_config(self) -> tuple[Path | None, dict[str, Any]]:
        path = self.files.optional("generation_config.json")
        return path, read_json(path) if path else {}

    @property
    def eos_token_ids(self) -> list[int]:
        return self._eos_token_ids

    @property
    def architectures(self) -> list[str]:
        listed = self.config.get("architectures")
        return [str(name) for name in (listed if isinstance(listed, list) else [listed]) if name]

    @property
    def text_config(self) -> dict[str, Any]:
        """The language model's settings, which a multimodal checkpoint nests."""
        nested = self.config.get("text_config")
        if not isinstance(nested, dict):
            return self.config
        # The output layer belongs to the outer model, so its config may be the one that ties it.
        tied = self.config.get("tie_word_embeddings") is True
        return nested | {"tie_word_embeddings": True} if tied else nested

    @property
    def precision(self) -> Precision:
        """The dtype that the config names, or else float32, which loses nothing."""
        # gpt-oss is published in bfloat16, but its config does not say so.
        usual = "bfloat16" if self.config.get("model_type") == "gpt_oss" else None
        for config in (self.config, self.text_config):
            named = config.get("dtype") or config.get("torch_dtype")
            name = str(named or usual).removeprefix("torch.")
            if name == "bfloat16":
                return "bfloat16"
            if name == "float16":
                return "float16"
        return "float32"

    @cached_property
    def identity(self) -> str:
        """The same for a copy of a checkpoint, and different for other weights or overrides."""
        digest = hashlib.sha256(json.dumps(self.config, sort_keys=True).encode())
        if self.revision is not None:
            commit = f"{self.name}@{self.revision}"
            return f"{commit}+{digest.hexdigest()}" if self._overrides else commit
        if self._weights_entry() is not None:  # With random weights, a config is enough.
            for path in self.weight_files():
                digest.update(_sampled_hash(path))
        return digest.hexdigest()

    def tokenizer_folder(self) -> Path:
        """Or the GGUF file that holds the tokenizer."""
        return _fetch_tokenizer(self.files)

    def weight_files(self) -> list[Path]:
        """Fetch the weights. If there is an index, only the files that it names count."""
        entry = self._weights_entry()
        if entry is None:
            raise CheckpointError(f"{self.name} has no weights: none of {', '.join(_WEIGHTS)}.")
        return self._indexed_files(entry) if entry.suffix == ".json" else [entry]

    def _indexed_files(self, index: Path) -> list[Path]:
        """Saving a model as one file leaves an earlier index behind, so that file comes first."""
        whole, names = index.name.removesuffix(".index.json"), _shard_names(index)
        if whole not in names and os.path.isfile(index.with_name(whole)):
            return [index.with_name(whole)]
        shards = []
        for name in names:
            if path := self.files.first(name):
                shards.append(path)
            elif whole not in names and (path := self.files.first(whole)):  # Only on the hub.
                return [path]
            else:
                raise CheckpointError(
                    f"{index} names {printable(name)}, which is missing. Download or copy it again."
                )
        return shards

    def _weights_entry(self) -> Path | None:
        """The file of the weights, or their index."""
        # AutoGPTQ named its file after its settings, as in gptq_model-4bit-128g. If the settings
        # are cached, look for that name at once, so that a cached model asks the hub nothing.
        cached = os.path.isfile(self.files.folder / _GPTQ_SETTINGS)
        entry = self.files.first(*_WEIGHTS, *(self._gptq_file_names() if cached else ()))
        if entry := entry or self.files.first(*self._gptq_file_names()):
            return entry
        others = list(self.files.folder.glob("*.safetensors"))
        if any(re.search(r"-\d+-of-\d+", path.name) for path in others):
            raise CheckpointError(f"{self.name} has shards, but not their index, {_WEIGHTS[0]}.")
        return others[0] if len(others) == 1 else None

    def _gptq_file_names(self) -> list[str]:
        """The hub's files cannot be listed, but AutoGPTQ's settings tell the name."""
        if (path := self.files.optional(_GPTQ_SETTINGS)) is None:
            return []
        settings = read_json(path)
        usual = f"gptq_model-{settings.get('bits')}bit-{settings.get('group_size')}g"
        bases = [str(base) for base in (settings.get("model_file_base_name"), usual) if base]
        bases = [base for base in bases if re.fullmatch(r"[\w.-]+", base)]
        return [base + suffix for suffix in (".safetensors", ".bin") for base in bases]


def open_checkpoint(
    name: str,
    revision: str | None = None,
    download_dir: str | None = None,
    overrides: dict[str, Any] | None = None,
) -> Checkpoint:
    """Open a folder, a hub name or the URL of a model's page. Only small files are fetched.

    A GGUF model is fetched whole, since its config is part of it.
    """
    if found := find_gguf(os.fspath(name), revision, download_dir):
        from surefoot.checkpoints.gguf.checkpoint import GgufCheckpoint

        return GgufCheckpoint(*found, overrides or {})
    files = open_files(name, revision, download_dir, required=("config.json",))
    return Checkpoint(files, overrides or {})


def open_target(config: EngineConfig) -> Checkpoint:
    """The checkpoint of the model to be served, with the options that bear on its reading."""
    found = open_checkpoint(config.model, config.revision, config.download_dir, config.hf_overrides)
    found.model_impl = config.model_impl
    found.pooler = read_pooler(found, config)
    return found


def open_tokenizer_folder(
    name: str, revision: str | None = None, download_dir: str | None = None
) -> Path:
    """Like `open_checkpoint(...).tokenizer_folder()`, but there need be no model."""
    has_own = any(os.path.isfile(Path(name, file).expanduser()) for file in _VOCABULARIES)
    if not has_own and (found := find_gguf(os.fspath(name), revision, download_dir)):
        return found[1]
    return _fetch_tokenizer(open_files(name, revision, download_dir, required=_VOCABULARIES))


def open_files(
    name: str, revision: str | None, download_dir: str | None, required: tuple[str, ...]
) -> Files:
    name = os.fspath(name)
    path = Path(os.path.expanduser(name))
    if name and os.path.isdir(path):
        return Folder(path.absolute())
    if os.path.isfile(path):
        check_file_type(path)
        raise CheckpointError(f"{name} is a file. Give its folder, {path.absolute().parent}.")
    if name.startswith(("/", ".", "~")):
        if (ray := ray_context()).group:
            raise CheckpointError(
                f"The folder {name} does not exist on {ray.host}. On Ray, every node must see the "
                "weights at the same path. Those that a trainer sends go under the server's TMPDIR."
            )
        raise CheckpointError(f"The folder {name} does not exist.")
    if page := _PAGE_URL.fullmatch(name):
        name = page["name"].removesuffix(".git")
        revision = revision or unquote(page["revision"] or "") or None

    from surefoot.checkpoints.hub import Repository  # A folder need not wait for this import.

    return Repository(name, revision, download_dir, required)


def _config_path(files: Files) -> Path:
    if path := files.first("config.json"):
        return path
    if files.optional("adapter_config.json"):
        raise CheckpointError(
            f"{files.name} holds an adapter. Serve its base model, and name it in --lora-modules."
        )
    nested = [*files.folder.glob("*/config.json"), *files.folder.glob("snapshots/*/config.json")]
    hint = f" Did you mean {min(nested).parent}?" if nested else ""
    raise CheckpointError(f"{files.name} has no config.json.{hint}")


def _fetch_tokenizer(files: Files) -> Path:
    vocabulary = files.first(*_VOCABULARIES)
    if vocabulary is None:
        raise CheckpointError(
            f"{files.name} has no tokenizer: none of {', '.join(_VOCABULARIES)}. "
            "Name one with --tokenizer."
        )
    if vocabulary.name == "vocab.json" and files.first("merges.txt") is None:
        raise CheckpointError(f"{files.name} has vocab.json, but no merges.txt.")
    for path in filter(None, [vocabulary, *map(files.optional, _TOKENIZER_EXTRAS)]):
        check_file_type(path)
    return files.folder


def _eos_token_ids(config: dict[str, Any], path: Path | None) -> list[int]:
    value = config.get("eos_token_id")
    ids = [] if value is None else value if isinstance(value, list) else [value]
    if any(type(id) is not int for id in ids):
        raise CheckpointError(
            f"{path}: eos_token_id must be an id or a list of ids, not {value!r}."
        )
    return [id for id in ids if id >= 0]  # Some old configs write -1 for "none".


def _shard_names(index: Path) -> list[str]:
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise CheckpointError(f"{index} has no weight_map.")
    for name in weight_map.values():
        if not isinstance(name, str) or {"..", "/"} & set(PurePosixPath(name).parts):
            raise CheckpointError(f"{index} names {name!r}, which is not a file of its folder.")
    return sorted(set(weight_map.values()))


def _sampled_hash(path: Path, blocks: int = 1024, block_size: int = 16384) -> bytes:
    """A hash of evenly spread blocks: all of a small file, and a bounded cost for a large one."""
    try:
        size = path.stat().st_size
        digest = hashlib.sha256(str(size).encode())
        with path.open("rb") as file:
            for offset in range(0, size, max(block_size, size // blocks)):
                file.seek(offset)
                digest.update(file.read(block_size))
    except OSError as error:
        raise unreadable(path, error) from error
    return digest.digest()
