"""A GGUF model as a `Checkpoint`."""

from pathlib import Path
from typing import Any

from surefoot.checkpoints.checkpoint import Checkpoint
from surefoot.checkpoints.files import Files, Folder
from surefoot.checkpoints.gguf.config import generation_config, model_config, pooling_method
from surefoot.checkpoints.gguf.header import Header
from surefoot.checkpoints.gguf.tokenizer import eos_token_ids


class _NoOtherFiles(Folder):
    """Whatever else lies beside the model may belong to another."""

    def __init__(self, files: Files, path: Path) -> None:
        super().__init__(files.folder)
        self.name, self.revision = f"{files.name}/{path.relative_to(files.folder)}", files.revision

    def optional(self, name: str) -> None:
        return None


class GgufCheckpoint(Checkpoint):
    def __init__(self, files: Files, path: Path, overrides: dict[str, Any]) -> None:
        """`path` is the model's first file. The others lie beside it."""
        self._header = Header(path)
        super().__init__(_NoOtherFiles(files, path), overrides)
        self.pooling_method = pooling_method(self._header)

    def _read_config(self) -> tuple[Path, dict[str, Any]]:
        return self._header.path, model_config(self._header)

    def _read_generation_config(self) -> tuple[Path, dict[str, Any]]:
        return self._header.path, generation_config(self._header)

    @property
    def eos_token_ids(self) -> list[int]:
        return super().eos_token_ids or eos_token_ids(self._header)  # An override comes first.

    def tokenizer_folder(self) -> Path:
        return self._header.path

    def weight_files(self) -> list[Path]:
        return self._header.paths

    def _weights_entry(self) -> Path:
        return self._header.path
