"""`surefoot`, with engines that recite given replies at a fixed pace, for `bench_front.py`.

    STAND_IN_SCRIPT=FILE python scripts/stand_in_engine.py serve MODEL [flags]

The front is the real one, and so are the engines' processes, their sockets and their loop.
"""

import gc
import logging
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

import msgspec
from msgspec.structs import replace

from surefoot.core.batch import PAGE_SIZE
from surefoot.core.config import EngineConfig
from surefoot.core.draws import Score
from surefoot.core.messages import Abort, Command, EngineInfo, Load, StepResult, Submit, Update
from surefoot.frontend.supervision import child, process
from surefoot.frontend.supervision.protocol import Ready
from surefoot.system import children
from surefoot.system.channel import forward_log

CONTEXT = 2**15
# As long in print as a model's float32 logprobs.
LOGPROBS = [-0.3178420066833496 * 1.37**rank for rank in range(20)]

logger = logging.getLogger("surefoot.stand_in")


class Reply(msgspec.Struct):
    tokens: list[int]
    per_step: int = 1  # More stands for accepted drafts.


class Script(msgspec.Struct):
    step_seconds: float
    vocab_size: int
    replies: list[Reply]  # A request's seed is the index of its reply.


class StandIn:
    """Has what the loop of an engine's process uses of `Engine`."""

    def __init__(self, config: EngineConfig, script: Script) -> None:
        config = replace(config, device="cpu", max_model_len=CONTEXT, max_num_seqs=2**12)
        self.info = EngineInfo(config, CONTEXT, script.vocab_size, 2**20 // PAGE_SIZE, "stand-in")
        self.progress = time.monotonic_ns
        self._script = script
        self._running: dict[int, Iterator[Update]] = {}
        self._admitted: list[int] = []
        self._step_ended = 0.0

    @property
    def busy(self) -> bool:
        return bool(self._running)

    def load(self) -> Load:
        admitted, self._admitted = self._admitted, []
        return Load(len(self._running), admitted=admitted)

    def handle(self, command: Command) -> None:
        if isinstance(command, Submit):
            if not self._running:
                self._step_ended = time.monotonic()
            self._running[command.id] = self._recite(command)
            self._admitted.append(command.id)
        elif isinstance(command, Abort):
            for id in command.ids:
                self._running.pop(id, None)

    def step(self, announce: Callable[..., None]) -> StepResult:
        updates = list(map(next, list(self._running.values())))
        self._step_ended += self._script.step_seconds
        if (late := time.monotonic() - self._step_ended) > 0.1:  # Its socket was full, say.
            logger.warning("The stand-in stalled for %.3f s.", late)
            self._step_ended += late
        time.sleep(max(-late, 0))
        return StepResult(updates, self.load())

    def _recite(self, submit: Submit) -> Iterator[Update]:
        reply = self._script.replies[submit.sampling.seed % len(self._script.replies)]
        tokens, count, report = reply.tokens[: submit.max_tokens], reply.per_step, submit.logprobs
        others, logprobs = reply.tokens[::-1], LOGPROBS[: report.top if report else 0]
        for at in range(len(submit.tokens) - submit.prompt_length, len(tokens), count):
            update = Update(submit.id, tokens[at : at + count])
            if count > 1:
                update.drafted, update.accepted = count, count - 1
            if report:
                top = range(others[at], others[at] + report.top - 1)
                update.scores = [
                    Score(token, LOGPROBS[0], 1, [token, *top][: report.top], logprobs)
                    for token in update.tokens
                ]
            if at + count >= len(tokens):
                update.finish = "length"
                del self._running[submit.id]
            yield update


def run_engine(front_pid: int, socket_fd: int, ping_fd: int, note_fd: int) -> NoReturn:
    children.live_as_long_as(front_pid)
    gc.disable()
    front = child.Front(socket_fd, ping_fd)
    start = front.channel.receive()
    forward_log(front.send, start.log_level)
    script = msgspec.json.decode(Path(os.environ["STAND_IN_SCRIPT"]).read_bytes(), type=Script)
    engine: Any = StandIn(start.config, script)
    front.send(engine.info)
    front.channel.receive()  # The vocabulary.
    front.send(Ready())
    child._serve(engine, front, note_fd)


def spawn(module: str, fds: Sequence[int], cwd: str | None = None, **env: str) -> children.Child:
    return children.spawn(Path(__file__).stem, fds, cwd, **env)


if __name__ == "__main__":
    if sys.argv[1].isdigit():
        run_engine(*map(int, sys.argv[1:]))
    from surefoot.cli.main import main

    process.spawn = spawn
    sys.exit(main())
