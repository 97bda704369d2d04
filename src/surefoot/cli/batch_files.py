"""OpenAI's batch files. The output is also the record of progress, from which a run resumes."""

import errno
import fcntl
import hashlib
import json
import logging
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import zip_longest
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from surefoot.core.errors import ConfigError, SurefootError
from surefoot.system.json_records import json_records
from surefoot.system.textfiles import read_text

logger = logging.getLogger(__name__)

ROUTES = (
    *("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"),
    *("/v1/embeddings", "/v1/rerank", "/v2/rerank", "/rerank", "/v1/score", "/score"),
)
_ID_PREFIX = "surefoot-"
_LINE_START = f'{{"id": "{_ID_PREFIX}'.encode()


class Job(NamedTuple):
    id: str  # A hash of the model and the request, so a result is reused for nothing else.
    custom_id: Any
    url: str = ""
    body: str = ""
    problem: str | None = None  # Why it cannot be sent.


def read_jobs(path: Path, model: str) -> list[Job]:
    # Bytes that are not UTF-8 are let through, so that only their own line fails.
    records = json_records(read_text(path, errors="surrogateescape"))
    if not any(isinstance(record.value, dict) for record in records):
        if bad := next((record for record in records if record.problem), None):
            raise ConfigError(f"{path}, {bad.place}, {bad.problem}.")
        raise ConfigError(f"{path} holds no requests. Each line must be a JSON object.")
    jobs: list[Job] = []
    places: dict[Any, str] = {}  # Where each custom_id was first used.
    for place, record, unreadable in records:
        custom_id = record.get("custom_id") if isinstance(record, dict) else None
        if problem := unreadable or _problem(record, places):
            problem = f"{place.capitalize()} {problem}."
            jobs.append(Job(_id(len(jobs), problem), custom_id, problem=problem))
        else:
            places[custom_id] = place
            url, body = record["url"], record["body"]
            jobs.append(Job(_id(model, custom_id, url, body), custom_id, url, json.dumps(body)))
    return jobs


def _problem(record: Any, places: dict[Any, str]) -> str | None:
    if not isinstance(record, dict):
        return "is not a JSON object"
    if not isinstance(record.get("custom_id"), str | int):
        return 'needs a "custom_id"'
    if record["custom_id"] in places:
        return f'repeats the "custom_id" of {places[record["custom_id"]]}'
    if str(record.get("method") or "POST").upper() != "POST":
        return 'has a "method" other than POST'
    if record.get("url") not in ROUTES:
        return f'needs a "url" among {", ".join(ROUTES)}'
    if not isinstance(record.get("body"), dict):
        return 'needs a JSON object as its "body"'
    if record["body"].get("stream"):
        return 'asks for a "stream", which a batch cannot give'
    return None


def _id(*parts: Any) -> str:
    return _ID_PREFIX + hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]


class Results:
    """The output file. Earlier answers are kept, and earlier failures are tried again.

    Results are only appended until `sort`, so a run advances as long as the disk holds one copy.
    """

    def __init__(self, path: Path, jobs: list[Job]) -> None:
        self._jobs = jobs
        self.errors: list[str] = []
        if path.exists() and not path.is_file():
            raise ConfigError(f"{path} must be a regular file, so that a run can resume from it.")
        self._path = path.resolve()
        with self._reporting():
            self._file: BinaryIO = self._path.open("a+b")
            try:
                self._lock()
                self._lines = self._resume()
            except BaseException:
                self.close()
                raise

    def close(self) -> None:
        with suppress(OSError):  # Every write was flushed, so its failure has been reported.
            self._file.close()

    @property
    def pending(self) -> list[Job]:
        return [job for job in self._jobs if job.id not in self._lines]

    def add(self, job: Job, status: int, body: Any) -> None:
        """Record the server's reply."""
        response = {"status_code": status, "request_id": job.id, "body": body}
        message = None if status == 200 else body["error"]["message"]
        self._append(job, response, message and {"code": "request_failed", "message": message})

    def refuse(self, job: Job) -> None:
        """Record a line that could not be sent."""
        self._append(job, None, {"code": "invalid_line", "message": job.problem})

    def sort(self) -> None:
        """Put the results into the order of the requests, and drop failures of earlier runs."""
        lines = [self._lines[job.id] for job in self._jobs if job.id in self._lines]
        with self._reporting():
            self._file.seek(0)
            if all(stored == line for stored, line in zip_longest(self._file, lines)):
                return
            try:
                self._replace_contents(lines)
            except OSError as error:
                if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                    raise
                logger.warning(
                    "%s has every result, but the disk has no room to sort them. Where a "
                    "custom_id has several, the last one counts. To sort them, free %s bytes and "
                    "run the same command.",
                    *(self._path, f"{sum(map(len, lines)):,}"),
                )

    def _append(self, job: Job, response: Any, error: Any) -> None:
        result = {"id": job.id, "custom_id": job.custom_id, "response": response, "error": error}
        line = json.dumps(result).encode() + b"\n"
        with self._reporting():
            self._file.write(line)
            self._file.flush()
        self._lines[job.id] = line
        if error:
            self.errors.append(error["message"])

    def _lock(self) -> None:
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            is_ours = os.path.samestat(os.fstat(self._file.fileno()), self._path.stat())
        except BlockingIOError:
            is_ours = False
        if not is_ours:
            raise ConfigError(f"Another run is writing {self._path}.")

    def _resume(self) -> dict[str, bytes]:
        """Returns the answers of earlier runs, and cuts off whatever follows the last of them."""
        ids = {job.id for job in self._jobs}
        answers, end, last = {}, 0, b"\n"
        self._file.seek(0)
        for number, line in enumerate(self._file, 1):
            looks_ours = line.startswith(_LINE_START) or _LINE_START.startswith(line)
            try:
                result = json.loads(line) if looks_ours else None
            except ValueError:
                if not line.endswith(b"\n"):
                    break  # A kill cut it short.
                result = None
            if result is None or "error" not in result:
                raise self._not_ours(number, "was not written by run-batch")
            if result["error"] is None:
                if result["id"] not in ids:
                    raise self._not_ours(number, "answers another request or model")
                answers[result["id"]] = line.rstrip() + b"\n"
                end, last = self._file.tell(), line
        self._file.truncate(end)
        if not last.endswith(b"\n"):
            self._file.write(b"\n")
            self._file.flush()
        return answers

    def _not_ours(self, line: int, reason: str) -> ConfigError:
        return ConfigError(
            f"{self._path} is not this batch's output: line {line} {reason}. "
            "Choose another file, or delete this one."
        )

    def _replace_contents(self, lines: list[bytes]) -> None:
        """Replace the file in one step, so that a kill leaves either the old or the new."""
        handle, name = tempfile.mkstemp(dir=self._path.parent, prefix=".surefoot-")
        new: BinaryIO = os.fdopen(handle, "w+b")
        try:
            fcntl.flock(new, fcntl.LOCK_EX)
            new.writelines(lines)
            new.flush()
            os.fsync(handle)
            shutil.copymode(self._path, name)
            os.replace(name, self._path)
            self._file, new = new, self._file
        finally:
            Path(name).unlink(missing_ok=True)
            new.close()

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise SurefootError(f"Cannot write {self._path}: {error.strerror}.") from None
