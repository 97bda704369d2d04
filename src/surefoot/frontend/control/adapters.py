"""The LoRA adapters that requests can choose, and the orders that keep the engine in step."""

import threading
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field

from surefoot.checkpoints.peft_files import read_adapter
from surefoot.core.config import EngineConfig
from surefoot.core.errors import CheckpointError, InvalidRequest
from surefoot.core.orders import LoadAdapter, Order, UnloadAdapter
from surefoot.frontend.requests.inputs import Adapter

# Takes the arguments of `OrderQueue.add`, and waits for the outcome.
Control = Callable[[Order, str | None, str | None], object]


@dataclass(frozen=True)
class LoRARequest:
    """Names an adapter in Python, as in vLLM. Its files are read when it is first used."""

    lora_name: str
    lora_int_id: int
    lora_path: str
    base_model_name: str | None = field(default=None, compare=False)  # It has no effect.
    load_inplace: bool = field(default=False, compare=False)  # Read the files again at each use.


class Adapters:
    """The engine keeps an adapter while a name or a request refers to it, and then until the next
    load or unload. Any thread may call these methods. Those that take `control` may block.
    """

    def __init__(self, config: EngineConfig) -> None:
        self._config = config
        self.named: dict[str, Adapter] = {}  # Replaced and never changed, so readers need no lock.
        self.requested: dict[LoRARequest, Adapter] = {}  # Likewise. Least recently used first.
        self._referred_to: weakref.WeakSet[Adapter] = weakref.WeakSet()
        self._in_engine: dict[str, str] = {}  # By digest: the name under which its order is kept.
        self._changing = threading.Lock()  # Held while the engine is changed.
        self._listing = threading.Lock()  # Held while `requested` is replaced.

    def start(self, control: Control) -> None:
        for name, path in self._config.lora_modules.items():
            try:
                self.load(control, name, path)
            except InvalidRequest as error:
                raise CheckpointError(str(error)) from None

    def load(self, control: Control, name: str, path: str, replace: bool = False) -> None:
        """Requests that are under way keep the adapter that they began with."""
        with self._changing:
            if name in self.named and not replace:
                message = f"The adapter `{name}` has already been loaded. Unload it first"
                raise InvalidRequest(f"{message}, or set `load_inplace`.", "lora_name")
            self.named = self.named | {name: self._load(control, name, path)}
            self._unload_unused(control)

    def unload(self, control: Control, name: str) -> None:
        with self._changing:
            self.named = {other: each for other, each in self.named.items() if other != name}
            self._unload_unused(control)

    def find(self, request: LoRARequest) -> Adapter | None:
        """None if it must be fetched."""
        if not isinstance(request, LoRARequest):
            kind = type(request).__name__
            raise InvalidRequest(f"lora_request must be a LoRARequest, not {kind}.", "lora_request")
        adapter = None if request.load_inplace else self.requested.get(request)
        return adapter and self._used(request, adapter)

    def fetch(self, control: Control, request: LoRARequest) -> Adapter:
        with self._changing:
            if (adapter := self.find(request)) is None:
                adapter = self._load(control, request.lora_name, request.lora_path)
                self._used(request, adapter)
                self._unload_unused(control)
            return adapter

    def remove(self, control: Control, lora_int_id: int) -> bool:
        with self._changing:
            with self._listing:
                removed = [each for each in self.requested if each.lora_int_id == lora_int_id]
                self.requested = {k: v for k, v in self.requested.items() if k not in removed}
            self._unload_unused(control)
            return bool(removed)

    def _used(self, request: LoRARequest, adapter: Adapter) -> Adapter:
        with self._listing:
            others = [pair for pair in self.requested.items() if pair[0] != request]
            self.requested = dict([*others, (request, adapter)][-self._config.max_cpu_loras :])
        return adapter

    def _load(self, control: Control, name: str, path: str) -> Adapter:
        if not self._config.enable_lora:
            raise InvalidRequest("Adapters need --enable-lora, or enable_lora=True.", "lora_path")
        try:
            files = read_adapter(path, self._config.download_dir)
            # Even if the engine should have it, since it may have lost it in a restart.
            kept_as = self._in_engine.get(files.digest, f"the adapter {name} ({files.digest})")
            control(LoadAdapter(files), kept_as, None)
        except (CheckpointError, InvalidRequest) as error:
            message = f"The adapter `{name}` cannot be loaded. {error}"
            raise InvalidRequest(message, "lora_path") from None
        self._in_engine[files.digest] = kept_as
        self._referred_to.add(adapter := Adapter(name, str(path), files.digest, int(time.time())))
        return adapter

    def _unload_unused(self, control: Control) -> None:
        for digest in self._in_engine.keys() - {each.digest for each in self._referred_to}:
            control(UnloadAdapter(digest), None, self._in_engine[digest])
            del self._in_engine[digest]
