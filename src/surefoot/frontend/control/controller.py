"""Pauses an engine, puts it to sleep and replaces its weights, with vLLM's and SGLang's methods.

They block. `LLM` calls them in its caller's thread, and the others in a thread of their own.
"""

import asyncio
import contextlib
import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Literal, Protocol, TypeVar, get_args

from surefoot.checkpoints import open_checkpoint
from surefoot.core.errors import CheckpointError, InvalidRequest, RequestFailed
from surefoot.core.messages import EngineInfo
from surefoot.core.orders import Reload, Source
from surefoot.frontend.control.senders import NamedTensors, Trainers, write_tensors
from surefoot.frontend.control.store import Store
from surefoot.frontend.control.tensor_files import TensorFile
from surefoot.frontend.requests.dispatcher import Dispatcher
from surefoot.frontend.requests.group import WeightsId
from surefoot.system.threads import call_in_thread

# What becomes of open requests: they end, they finish first, or they go on afterwards.
Mode = Literal["abort", "wait", "keep"]

DEFAULT_GROUP = "weight_update_group"
MAX_VERSION_LENGTH = 128  # Every reply repeats it.
# The parts that can sleep. The last is vLLM's level 0, which frees nothing.
_WEIGHTS, _CACHES, _SCHEDULING = "weights", "kv_cache", "scheduling"
_TAGS = {_WEIGHTS: _WEIGHTS, _CACHES: _CACHES, "cuda_graph": _CACHES, _SCHEDULING: _SCHEDULING}

T = TypeVar("T")


class Host(Protocol):
    """What drives the dispatcher and the engine."""

    def changing(self) -> AbstractContextManager[Dispatcher]: ...

    def wait(self, outcome: Future[None]) -> None:
        """Returns once it is done, or raises its error."""


@dataclass
class _Update:
    """Tensors that will take effect together."""

    ends_with_pause: bool = False
    files: list[TensorFile] = field(default_factory=list)
    version: str | None = None
    receiving: int = 0  # Calls that are still adding to it.
    failure: str = ""


class Controller:
    """Calls that change the engine take turns. A transfer holds up none of them."""

    def __init__(self, host: Host, info: EngineInfo) -> None:
        self._host = host
        self._turn = threading.RLock()
        self._download_dir = info.config.download_dir
        self._paused = False
        self._asleep: frozenset[str] = frozenset()
        self._store = Store()
        self._trainers = Trainers(info.config.all_ranks)
        self._update: _Update | None = None
        self._updates = 0
        version = info.config.weight_version or info.config.revision or "default"
        self._name_weights(WeightsId(version, info.fingerprint))

    def is_paused(self) -> bool:
        return self._paused

    def is_sleeping(self) -> bool:
        return bool(self._asleep)

    def get_weight_version(self) -> str:
        return self._weights.version

    def pause_generation(self, *, mode: Mode = "abort", clear_cache: bool = True) -> None:
        """New requests wait. `clear_cache` has no effect: new weights always empty the cache."""
        with self._held(mode):
            self._paused = True

    def resume_generation(self) -> None:
        """First applies the tensors that came during the pause. If that fails, the pause lasts."""
        with self._turn:
            if self._update and self._update.ends_with_pause:
                self.finish_weight_update()
            self._paused = False
            self._release()

    def sleep(self, level: int = 1, mode: Mode = "abort") -> None:
        """Levels 1 and 2 both free the weights and the caches. Level 0 only holds requests back."""
        if level not in (0, 1, 2):
            raise InvalidRequest(f"The level must be 0, 1 or 2, not {level!r}.", "level")
        self._fall_asleep({_WEIGHTS, _CACHES} if level else {_SCHEDULING}, mode)

    def release_memory_occupation(self, tags: Sequence[str] | None = None) -> None:
        """Frees these parts, or all, once the open requests have finished."""
        self._fall_asleep(_parts(tags), "wait")

    def wake_up(self, tags: Sequence[str] | None = None) -> bool:
        """Returns whether all is awake. Nothing is loaded before that, as an update may follow."""
        with self._turn:
            asleep = self._asleep - _parts(tags) - {_SCHEDULING}
            if not asleep and self._asleep - {_SCHEDULING}:
                self._reload(Reload())
            self._asleep = asleep
            self._release()
            return not asleep

    def update_weight_version(self, new_version: str) -> None:
        """Renames the weights that are served."""
        _check_version(new_version)
        with self._held("keep"):
            self._name_weights(self._weights._replace(version=new_version))

    def update_weights_from_disk(
        self, model_path: str | os.PathLike[str], weight_version: str | None = None
    ) -> None:
        """Takes a folder or a hub name. Its files are read again after a sleep or a crash."""
        _check_version(weight_version)
        source = _fetched(os.path.expanduser(model_path), self._download_dir)
        with self._held("wait"):
            self._replace(source, weight_version)
            self._discard_update()

    def start_weight_update(self) -> None:
        """Tensors now gather until `finish_weight_update`. An unfinished update is dropped."""
        with self._turn:
            self._discard_update()
            self._update = _Update()

    def finish_weight_update(self, weight_version: str | None = None) -> None:
        """Applies all the tensors that have gathered, or, if any has failed, none."""
        _check_version(weight_version)
        with self._turn:
            if not (update := self._update):
                raise InvalidRequest("No update has been started. Call start_weight_update first.")
            try:
                if update.failure or update.receiving:
                    cause = update.failure or "It was still being received."
                    raise InvalidRequest(f"A part of the update failed, so all is dropped. {cause}")
                if update.files:
                    self._apply(update.files, weight_version or update.version)
                elif weight_version:
                    self.update_weight_version(weight_version)
            finally:
                self._discard_update()

    def update_weights_from_tensor(
        self, named_tensors: NamedTensors, weight_version: str | None = None
    ) -> None:
        """Takes torch's tensors under the checkpoint's names. The others stay as they are."""
        self.gather([partial(write_tensors, named_tensors)], weight_version)

    def init_weights_update_group(
        self,
        master_address: str,
        master_port: int,
        rank_offset: int,
        world_size: int,
        group_name: str = DEFAULT_GROUP,
        backend: str = "nccl",
    ) -> None:
        """Joins a trainer's torch.distributed group, with one rank for each of the engine's."""
        self._trainers.join(
            master_address=master_address,
            master_port=master_port,
            rank_offset=rank_offset,
            world_size=world_size,
            group_name=group_name,
            backend=backend,
        )

    def update_weights_from_distributed(
        self,
        names: Sequence[str],
        dtypes: Sequence[object],
        shapes: Sequence[Sequence[int]],
        group_name: str = DEFAULT_GROUP,
        load_format: str | None = None,
        weight_version: str | None = None,
    ) -> None:
        """Receives a broadcast for each tensor, or one for all in a "flattened_bucket"."""
        receive = partial(self._trainers.receive, group_name, (names, dtypes, shapes), load_format)
        self.gather([receive], weight_version)

    def destroy_weights_update_group(self, group_name: str = DEFAULT_GROUP) -> None:
        self._trainers.leave(group_name)

    def init_weight_transfer_engine(self, request: Any) -> None:
        """Joins the NCCL group of vLLM's trainer engine. `request` has its `init_info`."""
        self._trainers.join_as_vllm(_field(request, "init_info"))

    def update_weights(self, request: Any) -> None:
        """Receives the tensors that the `update_info` of `request` lists, from that group."""
        receive = self._trainers.receive_as_vllm
        self.gather([lambda path: receive(_field(request, "update_info"), path)], None)

    def shutdown_weight_transfer_engine(self) -> None:
        self._trainers.leave()

    def gather(self, writers: Sequence[Callable[[Path], object]], version: str | None) -> None:
        """Each writer makes a safetensors file.

        Its tensors join the update that has been started. If there is none, they are applied at
        once, or during a pause with its end: SGLang's trainers send a model in many calls.
        """
        with self._turn:
            if self._paused and not self._update:
                self._update = _Update(ends_with_pause=True)
            alone, update = not self._update, self._update or _Update()
            update.receiving += 1
        paths: list[Path] = []
        files: list[TensorFile] = []
        try:
            with _file_errors():
                for write in writers:
                    paths.append(path := self._store.new_path())
                    write(path)
                    files.append(_sent_file(path))
            _check_version(version)  # Only now, so that a trainer's broadcasts do not hang.
            with self._turn:
                if alone:
                    self._apply(files, version)
                elif update is self._update:
                    update.files += files
                    update.version, paths = version or update.version, []
                else:
                    raise InvalidRequest("The update was ended while these tensors came.")
        except BaseException as error:
            update.failure = str(error) or repr(error)
            raise
        finally:
            with self._turn:
                update.receiving -= 1
            self._store.remove(paths)

    def close(self) -> None:
        self._trainers.close()
        self._store.close()

    def _fall_asleep(self, parts: set[str], mode: Mode) -> None:
        with self._held(mode):
            # First, since the engine may be asleep even if the call is interrupted.
            new, self._asleep = parts - self._asleep, self._asleep | parts
            if new - {_SCHEDULING}:
                self._reload(Reload(weights=_WEIGHTS not in self._asleep, caches=False))

    def _apply(self, files: list[TensorFile], version: str | None) -> None:
        if not any(file.specs for file in files):
            raise InvalidRequest("The update has no tensors.")
        folder, note = self._store.new_path(), ""
        try:
            with _file_errors():
                note = self._store.assemble(self._served(), files, folder)
            with self._held("wait"):
                self._replace(Source(str(folder)), version)
        except InvalidRequest as error:
            raise InvalidRequest(f"{note}{error}") from None
        finally:
            if self._served().config.model != str(folder):
                self._store.remove([folder])

    def _replace(self, source: Source, version: str | None) -> None:
        before = self._served()
        memory = self._asleep - {_SCHEDULING}
        try:
            self._reload(Reload(source, _WEIGHTS not in memory, not memory))
        finally:  # An interrupt may come after the engine has succeeded.
            if (served := self._served()) is not before:
                self._updates += 1
                self._name_weights(WeightsId(version or str(self._updates), served.fingerprint))
                if served.config.model != before.config.model:
                    self._store.remove([Path(before.config.model)])

    def _reload(self, order: Reload) -> None:
        with self._host.changing() as dispatcher:
            outcome = dispatcher.orders.add(order)
        self._host.wait(outcome)

    @contextlib.contextmanager
    def _held(self, mode: Mode) -> Iterator[None]:
        """Takes the turn, and empties the engine of sequences."""
        if mode not in get_args(Mode):
            raise InvalidRequest(f"The mode must be abort, wait or keep, not {mode!r}.", "mode")
        if mode == "abort":  # Before the turn too, whose holder may be waiting for those requests.
            with self._host.changing() as dispatcher:
                dispatcher.abort(dispatcher.unfinished_requests())
        with self._turn:
            try:
                with self._host.changing() as dispatcher:
                    if mode == "abort":
                        dispatcher.abort(dispatcher.unfinished_requests())
                    emptied = dispatcher.hold(lets_finish=mode == "wait")
                self._host.wait(emptied)
                yield
            finally:
                self._release()

    def _release(self) -> None:
        if not (self._paused or self._asleep):
            with self._host.changing() as dispatcher:
                dispatcher.release()

    def _served(self) -> EngineInfo:
        with self._host.changing() as dispatcher:
            return dispatcher.orders.served

    def _name_weights(self, weights: WeightsId) -> None:
        with self._host.changing() as dispatcher:
            self._weights = dispatcher.weights = weights

    def _discard_update(self) -> None:
        update, self._update = self._update, None
        self._store.remove(file.path for file in (update.files if update else ()))


async def in_own_thread(call: Callable[[], T]) -> T:
    """It may wait for minutes, so it takes no pool's thread. Cancelling this does not stop it."""
    return await asyncio.wrap_future(call_in_thread(call, "surefoot-control"))


def _fetched(model: str, download_dir: str | None) -> Source:
    """A download, or a name that is wrong, should hold up no request."""
    try:
        checkpoint = open_checkpoint(model, download_dir=download_dir)
        checkpoint.weight_files()
    except CheckpointError as error:
        raise InvalidRequest(str(error), "model_path") from None
    return Source(os.path.abspath(model) if os.path.exists(model) else model, checkpoint.revision)


def _parts(tags: Sequence[str] | None) -> set[str]:
    if unknown := [tag for tag in tags or () if tag not in _TAGS]:
        raise InvalidRequest(f"The tag {unknown[0]!r} is not one of {', '.join(_TAGS)}.", "tags")
    return {_TAGS[tag] for tag in tags or (_WEIGHTS, _CACHES)}


def _check_version(version: str | None) -> None:
    if version is not None and not (
        isinstance(version, str)
        and 0 < len(version) <= MAX_VERSION_LENGTH
        and version.isprintable()
    ):
        message = f"A version must be a text of 1 to {MAX_VERSION_LENGTH} printable characters."
        raise InvalidRequest(message, "weight_version")


def _field(request: Any, name: str) -> Mapping[str, Any]:
    """vLLM takes a dict, or an object with this one field."""
    found = request.get(name) if isinstance(request, Mapping) else getattr(request, name, None)
    if not isinstance(found, Mapping):
        raise InvalidRequest(f"The request needs a dict in `{name}`.", name)
    return found


def _sent_file(path: Path) -> TensorFile:
    try:
        return TensorFile(path)
    except ValueError as error:
        raise InvalidRequest(
            f"The tensors are not a safetensors file: {error}. A pickle is never loaded, since "
            "that can run any code."
        ) from None


@contextlib.contextmanager
def _file_errors() -> Iterator[None]:
    try:
        yield
    except CheckpointError as error:
        raise InvalidRequest(f"The served checkpoint cannot be read any more. {error}") from None
    except OSError as error:
        raise RequestFailed(f"The tensors cannot be stored in TMPDIR: {error}") from None
