"""Finds the GGUF model that a name means, among the files of a folder or a repository."""

import os
import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from surefoot.checkpoints.files import Files, Folder, is_gguf, printable
from surefoot.core.errors import CheckpointError

PART = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)  # Of a split model.
_USUAL_QUANTIZATION = "Q4_K_M"  # As in llama.cpp.
# Image encoders, MTP heads and the quantizer's statistics are published beside the models.
_NOT_A_MODEL = re.compile(r"mmproj|imatrix|^mtp-", re.IGNORECASE)
_HUB_NAME = re.compile(
    r"(?:(?:https?://)?(?:www\.)?(?:huggingface\.co|hf\.co)/)?(?P<repository>\w[\w.-]*/[\w.-]+)"
    r"(?:/(?:tree|blob|resolve)/(?P<revision>refs/pr/\d+|[^/?#]+))?"
    r"(?:[/:](?P<file>[^?#]+\.gguf)|:(?P<type>[\w.-]+)|/)?(?:[?#].*)?",
    re.IGNORECASE,
)


def find_gguf(name: str, revision: str | None, cache: str | None) -> tuple[Files, Path] | None:
    """The model's first file, with the others fetched beside it. None if `name` is not GGUF."""
    path = Path(os.path.expanduser(name)).absolute()
    if os.path.isfile(path):
        if not (_has_suffix(name) or is_gguf(path)):
            return None
        first = path.with_name(part_names(path.name)[0])
        return Folder(path.parent), first if os.path.isfile(first) else path
    if name and os.path.isdir(path):
        has_others = any(path.glob("*.safetensors")) or any(path.glob("pytorch_model*"))
        return _in_folder(path, None) if any(path.glob("*.gguf")) and not has_others else None
    folder, _, quantization = str(path).rpartition(":")
    if folder and os.path.isdir(folder):
        return _in_folder(Path(folder), quantization)
    named = _HUB_NAME.fullmatch(name)
    if _has_suffix(name) and not (named and named["file"]):
        raise CheckpointError(f"The file {name} does not exist.")
    if not named or not (named["file"] or named["type"] or "gguf" in named["repository"].lower()):
        return None
    revision = revision or unquote(named["revision"] or "") or None
    return _on_hub(
        named["repository"], revision, cache, unquote(named["file"] or ""), named["type"]
    )


def _in_folder(folder: Path, quantization: str | None) -> tuple[Files, Path]:
    paths = [*folder.glob("*"), *folder.glob("*/*")]
    files = [path.relative_to(folder).as_posix() for path in paths]
    return Folder(folder), folder / _choose(str(folder), files, quantization)


def _on_hub(
    name: str, revision: str | None, cache: str | None, file: str, quantization: str | None
) -> tuple[Files, Path] | None:
    from surefoot.checkpoints import hub  # A folder need not wait for this import.

    wanted = quantization or _USUAL_QUANTIZATION
    cached = _models(hub.cached_files(name, revision, cache))
    if file:
        candidates = part_names(file)[:1]
    elif len(fitting := _of_quantization(cached, wanted)) == 1:
        candidates = fitting
    elif (listed := hub.listed_files(name, revision)) is None:
        is_only = len(cached) == 1 and not quantization
        candidates = cached if is_only else _likely_names(name, wanted)
    elif quantization or _models(listed):
        candidates = [_choose(name, listed, quantization)]
    else:
        return None
    repository = hub.Repository(name, revision, cache, tuple(candidates))
    first = next(each for each in candidates if os.path.isfile(repository.folder / each))
    for part in part_names(first)[1:]:
        repository.first(part)  # One that the hub lacks is reported when the model is read.
    return repository, repository.folder / first


def _has_suffix(name: str) -> bool:
    return name.lower().endswith(".gguf")


def part_names(name: str) -> list[str]:
    """All the files of a model, from the name of any one."""
    if not (part := PART.search(name)):
        return [name]
    return [PART.sub(f"-{i:05}-of-{part[2]}", name) for i in range(1, max(int(part[2]), 1) + 1)]


def _models(files: Iterable[str]) -> list[str]:
    """The first file of each model."""
    return sorted(
        {
            part_names(file)[0]
            for file in files
            if _has_suffix(file) and not _NOT_A_MODEL.search(PurePosixPath(file).name)
        }
    )


def _of_quantization(files: Iterable[str], quantization: str) -> list[str]:
    """`Q4_K` is not `Q4_K_M`, and `Q4_K_M` means `UD-Q4_K_M` only if there is no other."""
    ending = rf"(?:^|[-._/]){re.escape(quantization)}(?:[-.].*)?\.gguf$"
    found = [file for file in _models(files) if re.search(ending, file, re.IGNORECASE)]
    shortest = min((len(PART.sub("", file)) for file in found), default=0)
    return [file for file in found if len(PART.sub("", file)) == shortest]


def _choose(place: str, files: Iterable[str], quantization: str | None) -> str:
    """Without a `quantization`: the only model, or else the usual one."""
    candidates = _models(files)
    if not quantization and len(candidates) == 1:
        return candidates[0]
    wanted = quantization or _USUAL_QUANTIZATION
    if len(found := _of_quantization(candidates, wanted)) == 1:
        return found[0]
    if not candidates:
        raise CheckpointError(f"{place} has no GGUF model.")
    raise CheckpointError(
        f"{place} has {len(found) or 'no'} GGUF models of type {wanted}. Name one of its files, "
        f"as in {place}/{printable(candidates[0])}: {printable(', '.join(candidates[:40]))}."
    )


def _likely_names(repository: str, quantization: str) -> list[str]:
    """What publishers call the file, for a mirror of the hub that lists nothing."""
    model = re.sub(r"[-_.]gguf$", "", repository.rpartition("/")[2], flags=re.IGNORECASE)
    names = [f"{model}{joint}{quantization.upper()}.gguf" for joint in "-."]
    return [*names, names[0].lower()]
