"""A repository on the Hugging Face hub, pinned to one commit.

Files are fetched by name, since mirrors often cannot list a repository. The cache comes first: a
cached revision is used as it is, without asking whether a newer commit exists.
"""

import contextlib
import logging
from pathlib import Path

from huggingface_hub import (
    HfApi,
    constants,
    errors,
    get_hf_file_metadata,
    hf_hub_download,
    hf_hub_url,
    try_to_load_from_cache,
)
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

from surefoot.core.errors import CheckpointError

logger = logging.getLogger(__name__)

# How long a cached model waits to hear about an optional file that is not in the cache.
QUICK_TIMEOUT_SECONDS = 2
_WEIGHT_PATTERNS = ("*.safetensors", "*.bin")
# The hub also gives these for a private repository, so they say nothing about a file.
_UNKNOWN = (errors.RepositoryNotFoundError, errors.RevisionNotFoundError)


class Repository:
    unconfirmed: frozenset[str] = frozenset()

    def __init__(
        self, name: str, revision: str | None, cache: str | None, required: tuple[str, ...]
    ) -> None:
        """The repository must have one of the `required` files. That file's commit is pinned."""
        try:
            validate_repo_id(name)
        except errors.HFValidationError as error:
            raise CheckpointError(
                f"{name!r} is neither an existing folder nor a model name like 'owner/model'."
            ) from error
        self.name = name
        self.revision = revision
        self._cache = Path(cache).expanduser() if cache else None
        self._reachable = not constants.HF_HUB_OFFLINE
        self._pinned = self._has_downloaded = False
        path = self.first(*required)
        if path is None:
            at = f" at revision {revision!r}" if revision else ""
            raise CheckpointError(
                f"{name} is not a folder, and the hub has no {required[0]} for it{at}. Check the "
                "name; for a private model, set HF_TOKEN."
            )
        # The file may lie in a folder of the repository.
        found = max((each for each in required if path.as_posix().endswith(f"/{each}")), key=len)
        self.folder = path.parents[found.count("/")]
        self.revision, self._pinned = self.folder.name, True
        # Decided now, since another process of the engine may be downloading the weights.
        self._was_cached = path.name != "config.json" or any(
            any(self.folder.glob(pattern)) for pattern in _WEIGHT_PATTERNS
        )

    def first(self, *names: str) -> Path | None:
        for get in (self._cached, self._download):
            for name in names:
                if path := get(name):
                    return path
        return None

    def optional(self, name: str) -> Path | None:
        if path := self._cached(name):
            return path
        # huggingface_hub caches a missing file in the same way, but only if the 404 names a commit.
        absent = self.folder.parents[1] / ".no_exist" / self.folder.name / name
        if absent.exists():
            return None
        if not self._reachable:
            self.unconfirmed |= {name}
            return None
        try:
            path = self._download(name) if self._may_exist(name) else None
        except _NoAnswer as error:
            logger.warning("Using the cached files of %s, since %s.", self.name, error)
            self._reachable = False
            self.unconfirmed |= {name}
            return None
        if path is None:
            with contextlib.suppress(OSError):  # The cache may be read-only.
                absent.parent.mkdir(parents=True, exist_ok=True)
                absent.touch()
        return path

    def _may_exist(self, name: str) -> bool:
        """Spare a model that is already cached the timeouts and retries of a download."""
        if self._has_downloaded or not self._was_cached:
            return True
        try:
            url = hf_hub_url(self.name, name, revision=self.revision)
            get_hf_file_metadata(url, timeout=QUICK_TIMEOUT_SECONDS)
        except Exception as error:  # The client passes on whatever its HTTP library raises.
            if _says_file_is_absent(error):
                return False
            raise _NoAnswer(f"the hub cannot be asked for {name} ({_reason(error)})") from error
        return True

    def _cached(self, name: str) -> Path | None:
        path = try_to_load_from_cache(self.name, name, self._cache, self.revision)
        return Path(path) if isinstance(path, str) else None

    def _download(self, name: str, retry: bool = True) -> Path | None:
        """None only if the hub says that there is no such file."""
        try:
            path = hf_hub_download(self.name, name, revision=self.revision, cache_dir=self._cache)
        except Exception as error:
            if retry and _status(error) == 401:  # The client retries other transient errors.
                return self._download(name, retry=False)
            if isinstance(error, errors.GatedRepoError):
                raise CheckpointError(
                    f"{self.name} is gated. Accept its terms at {constants.ENDPOINT}/{self.name}, "
                    "and set HF_TOKEN to a token of that account."
                ) from error
            if _says_file_is_absent(error) or (isinstance(error, _UNKNOWN) and not self._pinned):
                return None
            raise CheckpointError(
                f"Cannot download {name} of {self.name}, and it is not cached: {_reason(error)}."
            ) from error
        self._has_downloaded = True
        return Path(path)


def cached_files(name: str, revision: str | None, cache: str | None) -> list[str]:
    root = Path(cache or constants.HF_HUB_CACHE).expanduser() / f"models--{name.replace('/', '--')}"
    commit = revision or "main"
    with contextlib.suppress(OSError):
        commit = (root / "refs" / commit).read_text().strip()
    folder = root / "snapshots" / commit
    return [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]


def listed_files(name: str, revision: str | None) -> list[str] | None:
    """None if the hub does not say. A download then gives the reason, if there is one."""
    try:
        return list(HfApi(constants.ENDPOINT).list_repo_files(name, revision=revision))
    except Exception as error:  # The client passes on whatever its HTTP library raises.
        logger.debug("Cannot list the files of %s: %s", name, _reason(error))
        return None


class _NoAnswer(Exception):
    pass


def _says_file_is_absent(error: BaseException) -> bool:
    return _status(error) == 404 and not isinstance(error, _UNKNOWN)


def _status(error: BaseException | None) -> int | None:
    if error is None:
        return None
    if isinstance(error, errors.HfHubHTTPError):
        return error.response.status_code
    return _status(error.__cause__)


def _reason(error: BaseException) -> str:
    if constants.HF_HUB_OFFLINE:
        return "HF_HUB_OFFLINE is set"
    if status := _status(error):
        return f"{constants.ENDPOINT} answered with status {status}"
    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        return f"{constants.ENDPOINT} cannot be reached ({_reason(error.__cause__)})"
    return str(error).partition("\n")[0].rstrip(".") or type(error).__name__
