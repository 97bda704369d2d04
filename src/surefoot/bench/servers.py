"""The servers under test: reached at a URL, or started from a command and stopped again."""

import re
import shlex
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import psutil

from surefoot.bench.client import Client, NotReady
from surefoot.bench.workload import BenchError

_SECONDS_TO_STOP = 10


class Target(NamedTuple):
    name: str
    source: str  # A URL, or a command with "{port}" in it.

    @classmethod
    def parse(cls, text: str, default_name: str) -> "Target":
        named = re.fullmatch(r"([\w.+-]+)=(.*)", text, re.DOTALL)
        target = cls(*named.groups()) if named else cls(default_name, text)
        if not target.is_url and "{port}" not in target.source:
            raise BenchError(
                f"{target.source!r} is neither an http(s) URL nor a command with {{port}} in it."
            )
        return target

    @property
    def is_url(self) -> bool:
        return self.source.startswith(("http://", "https://"))


@dataclass
class Server:
    client: Client
    process: psutil.Popen | None = None
    ready_seconds: float | None = None
    peak_memory: int | None = None

    def sample_memory(self) -> None:
        """Reading PSS walks the server's page tables, so never call this while timing."""
        if self.process is None:
            return
        total = 0
        for process in _process_tree(self.process):
            with suppress(psutil.Error):
                memory = process.memory_full_info()
                total += getattr(memory, "pss", memory.rss)  # Only Linux has PSS.
        self.peak_memory = max(self.peak_memory or 0, total)


@contextmanager
def open_server(
    target: Target, *, model: str | None, api_key: str | None, timeout: float, logs: Path | None
) -> Iterator[Server]:
    if target.is_url:
        client = Client(target.name, target.source, api_key, timeout)
        client.connect(model)
        yield Server(client)
        return
    port = _free_port()
    with ExitStack() as stack:
        folder = logs or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        log = folder / f"{target.name}.log"
        start = time.monotonic()
        process = _start(target, port, log)
        stack.callback(_stop, process)
        server = Server(Client(target.name, f"http://127.0.0.1:{port}", api_key, timeout), process)
        while not _is_ready(server.client, model):
            if process.poll() is not None:
                problem = f"exited with status {process.returncode}"
                raise BenchError(f"{target.name} {problem}. {_log_tail(log)}")
            if time.monotonic() - start > timeout:
                raise BenchError(f"{target.name} was not ready in {timeout:g} s. {_log_tail(log)}")
            server.sample_memory()
            time.sleep(0.2)
        server.ready_seconds = time.monotonic() - start
        yield server


def _start(target: Target, port: int, log: Path) -> psutil.Popen:
    try:
        command = shlex.split(target.source.replace("{port}", str(port)))
        log.parent.mkdir(parents=True, exist_ok=True)
        with log.open("wb") as output:
            return psutil.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
    except (OSError, ValueError) as error:
        raise BenchError(f"Cannot start {target.name}: {error}") from None


def _is_ready(client: Client, model: str | None) -> bool:
    try:
        client.connect(model)
    except NotReady:
        return False
    return True


def _stop(root: psutil.Popen) -> None:
    tree = _process_tree(root)
    for process in tree:
        with suppress(psutil.Error):
            process.terminate()
    try:
        psutil.wait_procs(tree, timeout=_SECONDS_TO_STOP)
    finally:
        for process in tree:
            with suppress(psutil.Error):
                process.kill()
        root.wait()


def _process_tree(root: psutil.Process) -> list[psutil.Process]:
    try:
        return [root, *root.children(recursive=True)]
    except psutil.Error:
        return []


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def _log_tail(log: Path) -> str:
    lines = log.read_text(errors="replace").strip().splitlines()
    return "Its last output: " + " | ".join(lines[-3:]) if lines else "It printed nothing."
