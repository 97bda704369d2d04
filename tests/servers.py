"""Real `surefoot serve` processes for tests.

with launch(folder, "--max-num-seqs", "4") as server:
    server.openai().completions.create(model=server.model, prompt="Hello")
"""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

SUREFOOT = Path(sys.executable).with_name("surefoot")
PATIENCE = 240  # Seconds. Only a failing test waits this long.


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until(condition, what):
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting until {what}"
        time.sleep(0.02)
    return value


def gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE or not process.is_running()
    except psutil.NoSuchProcess:
        return True


class Server:
    def __init__(self, process, port, log_path, key):
        self.process = process
        self.port = port
        self.url = f"http://127.0.0.1:{port}"
        self.key = key
        self._log_path = log_path
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        self.http = httpx.Client(
            base_url=self.url, headers=headers, timeout=PATIENCE, trust_env=False
        )

    @property
    def model(self):
        return self.http.get("/v1/models").json()["data"][0]["id"]

    def openai(self):
        from openai import OpenAI

        return OpenAI(base_url=f"{self.url}/v1", api_key=self.key or "EMPTY", max_retries=0)

    def anthropic(self):
        from anthropic import Anthropic

        return Anthropic(base_url=self.url, api_key=self.key or "EMPTY", max_retries=0)

    def log(self):
        return self._log_path.read_text(errors="replace")

    def metric(self, name, **labels):
        """The sum of the samples with this name and these labels."""
        values = [
            sample.value
            for family in text_string_to_metric_families(self.http.get("/metrics").text)
            for sample in family.samples
            if sample.name == name and labels.items() <= sample.labels.items()
        ]
        assert values, f"no metric is named {name}"
        return sum(values)

    def engine_pid(self):
        """The engine is the child that has loaded torch, so the largest."""
        children = psutil.Process(self.process.pid).children()
        return max(children, key=lambda child: child.memory_info().rss).pid

    def ready(self):
        assert self.process.poll() is None, f"the server has exited:\n{self.log()}"
        try:
            return self.http.get("/health").status_code == 200
        except httpx.TransportError:
            return False


@contextlib.contextmanager
def launch(model, *flags, env=None, port=None, wait=True, command=(SUREFOOT,)):
    """Run a server on a free port until the block ends. `--api-key` reaches its clients too.

    If `model` is None, the flags name it.
    """
    flags = [str(flag) for flag in flags]
    port = port or free_port()
    key = flags[flags.index("--api-key") + 1] if "--api-key" in flags else None
    inherited = {name: value for name, value in os.environ.items() if not name.endswith("_API_KEY")}
    with tempfile.NamedTemporaryFile(prefix="surefoot-", suffix=".log") as log:
        process = subprocess.Popen(
            [*command, "serve", *([str(model)] if model else []), "--port", str(port), *flags],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            env=inherited | (env or {}),
        )
        server = Server(process, port, Path(log.name), key)
        try:
            if wait:
                wait_until(server.ready, "the server is ready")
            yield server
        finally:
            server.http.close()
            process.terminate()
            try:
                process.wait(60)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()
                raise
