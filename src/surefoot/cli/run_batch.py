"""`surefoot run-batch`: sends each line to the server's own routes, without a socket."""

import asyncio
import logging
import sys
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from surefoot.cli.batch_files import Job, Results, read_jobs
from surefoot.cli.command import Settings, model_command, read_settings
from surefoot.core.errors import ConfigError
from surefoot.options.option import Option
from surefoot.options.table import REQUESTS

if TYPE_CHECKING:
    from httpx import AsyncClient

    from surefoot.frontend.supervision.supervised import SupervisedEngine

_FILES = [
    Option("input_file", "FILE", "A request on each line: custom_id, method, url, body", also="-i"),
    Option("output_file", "FILE", "A result on each line, in the same order", also="-o"),
]
COMMAND = model_command(
    "run-batch MODEL -i REQUESTS.jsonl -o RESULTS.jsonl [options]",
    "Answer a file in OpenAI's batch format. A bad line fails alone. The same command resumes an\n"
    "interrupted run, and tries failed lines again.",
    {"Batch files": _FILES, "Requests": REQUESTS},
)
_SECONDS_BEFORE_RETRY = 0.5


def main(arguments: list[str]) -> int:
    logging.getLogger("surefoot").setLevel(logging.WARNING)  # The bar shows the progress.
    settings = read_settings(COMMAND, arguments)
    if len(settings.own) < len(_FILES):
        raise ConfigError("run-batch needs -i REQUESTS.jsonl and -o RESULTS.jsonl.")
    source, target = (Path(settings.own[option.name]) for option in _FILES)
    adapters = [f"{name}={path}" for name, path in sorted(settings.engine.lora_modules.items())]
    jobs = read_jobs(source, " ".join([settings.engine.model, *adapters]))

    with closing(Results(target, jobs)) as results:
        for job in jobs:
            if job.problem:
                results.refuse(job)
        try:
            if results.pending:
                _run(settings, results, total=len(jobs))
        except KeyboardInterrupt:
            left = len(results.pending)
            print(f"Stopped with {left} to go. The same command resumes.", file=sys.stderr)
            raise
        results.sort()

    summary = f"{len(jobs) - len(results.errors)} of {len(jobs)} requests are answered in {target}."
    if results.errors:
        summary += f" The first failure: {results.errors[0]!r}"
    print(summary, file=sys.stderr)
    return 0


def _run(settings: Settings, results: Results, total: int) -> None:
    from httpx import ASGITransport, AsyncClient
    from tqdm import tqdm

    from surefoot.frontend.supervision.supervised import SupervisedEngine
    from surefoot.server.app import create_app

    with SupervisedEngine(settings.engine) as engine:
        app = create_app(engine, replace(settings.server, api_keys=()))
        transport = ASGITransport(app, raise_app_exceptions=False)
        client = AsyncClient(transport=transport, base_url="http://localhost")
        with tqdm(total=total, initial=total - len(results.pending), unit="request") as progress:
            # Twice what can run, so that the engine never waits for the next request.
            senders = 2 * engine.info.config.max_running
            asyncio.run(_send_all(client, engine, results, senders, progress.update))


async def _send_all(
    client: "AsyncClient",
    engine: "SupervisedEngine",
    results: Results,
    senders: int,
    advance: Callable[[], object],
) -> None:
    async def send(job: Job) -> None:
        while True:
            headers = {"Content-Type": "application/json"}
            response = await client.post(job.url, content=job.body, headers=headers)
            if response.status_code != 503:
                return results.add(job, response.status_code, response.json())
            if engine.error:
                raise engine.error
            await asyncio.sleep(_SECONDS_BEFORE_RETRY)  # The queue is full.

    async def work() -> None:
        for job in pending:
            await send(job)
            advance()

    pending = iter(results.pending)
    await asyncio.gather(*(work() for _ in range(senders)))
