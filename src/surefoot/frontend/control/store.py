"""A temporary folder for the tensors that trainers send, and for the checkpoints made of them."""

import itertools
import json
import os
import shutil
import tempfile
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path

from surefoot.checkpoints import Checkpoint, open_target
from surefoot.checkpoints.files import is_gguf
from surefoot.core.errors import CheckpointError, InvalidRequest
from surefoot.core.messages import EngineInfo
from surefoot.frontend.control.tensor_files import TensorFile

_INDEX = "model.safetensors.index.json"
_EMBEDDINGS = ("embed_tokens.weight", "embeddings.weight", "embed_in.weight", "wte.weight")
_HEADS = ("lm_head.weight", "embed_out.weight")

# Of the base checkpoint. The last are the layers that sentence-transformers keeps apart.
_KEPT_FILES = ("*.json", "*/config.json", "*_Dense/*")


class Store:
    def __init__(self) -> None:
        self._numbers = itertools.count()

    @cached_property
    def _folder(self) -> tempfile.TemporaryDirectory[str]:
        return tempfile.TemporaryDirectory(prefix="surefoot-weights-", ignore_cleanup_errors=True)

    def new_path(self) -> Path:
        return Path(self._folder.name, str(next(self._numbers)))

    def remove(self, paths: Iterable[Path]) -> None:
        """Those that are not the store's own are left alone."""
        for path in filter(self._owns, paths):
            if path.is_dir():
                shutil.rmtree(path, ignore_errors=True)
            else:
                path.unlink(missing_ok=True)

    def close(self) -> None:
        if folder := vars(self).get("_folder"):
            folder.cleanup()

    def assemble(self, served: EngineInfo, sent: Sequence[TensorFile], folder: Path) -> str:
        """Makes a checkpoint in `folder`, which depends on no other file.

        Tensors that were not sent stay as they are served. But if some were sent under names that
        the served checkpoint lacks, the two cannot be matched up, and the update must stand alone.
        Returns why that is so, or nothing.
        """
        base = open_target(served.config)
        if is_gguf(base.config_path):
            raise InvalidRequest(
                f"{base.name} is a GGUF file, which cannot take single tensors. Update it from "
                "disk, or serve the checkpoint that it was made from."
            )
        names = {name for file in sent for name in file.specs}
        old = [] if served.config.load_format == "dummy" else _tensor_files(base)
        known = {name for file in old for name in file.specs}
        unknown = [name for name in names - known if not name.endswith(_HEADS)]
        stale = known if unknown else names | _tied_heads(base, known, names)
        if known - stale and base.identity != served.checkpoint:
            raise InvalidRequest(
                f"The weights in {base.name} have changed since they were loaded, so an update "
                "must bring every tensor."
            )

        folder.mkdir()
        for path in [path for each in _KEPT_FILES for path in base.files.folder.glob(each)]:
            if not path.name.endswith(".index.json"):
                copy = folder / path.relative_to(base.files.folder)
                copy.parent.mkdir(exist_ok=True)
                shutil.copyfile(path, copy)
        homes: dict[str, str] = {}
        for number, file in enumerate([*reversed(sent), *old]):  # The newest of each tensor.
            wanted = [name for name in file.specs if name not in homes]
            wanted = [name for name in wanted if number < len(sent) or name not in stale]
            shard = folder / f"{number}.safetensors"
            if wanted and len(wanted) == len(file.specs) and self._owns(file.path):
                os.link(file.path, shard)
            elif wanted:
                file.copy(wanted, shard)
            homes |= dict.fromkeys(wanted, shard.name)
        (folder / _INDEX).write_text(json.dumps({"weight_map": homes}))
        if not unknown:
            return ""
        return f"The served checkpoint has no tensor {min(unknown)!r}, so all had to be sent. "

    def _owns(self, path: Path) -> bool:
        return "_folder" in vars(self) and path.is_relative_to(self._folder.name)


def _tensor_files(checkpoint: Checkpoint) -> list[TensorFile]:
    paths = checkpoint.weight_files()
    try:
        return [TensorFile(path) for path in paths if path.suffix == ".safetensors"]
    except ValueError as error:
        raise CheckpointError(f"A file of {checkpoint.name} is damaged: {error}.") from None


def _tied_heads(base: Checkpoint, known: set[str], sent: set[str]) -> set[str]:
    """A trainer sends a tied matrix once, but a checkpoint may hold it under both names."""
    tied = base.text_config.get("tie_word_embeddings", True)
    if tied and any(name.endswith(_EMBEDDINGS) for name in sent):
        return {name for name in known if name.endswith(_HEADS)}
    return set()
