"""`surefoot chat`"""

import asyncio
import logging
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from time import perf_counter
from typing import TYPE_CHECKING, Any

from surefoot.cli.command import model_command, read_settings
from surefoot.core.errors import ConfigError, InvalidRequest, RequestFailed
from surefoot.frontend.requests.inputs import Request
from surefoot.frontend.requests.params import RequestOutputKind, SamplingParams
from surefoot.frontend.text.template import Chat
from surefoot.options.option import Option
from surefoot.options.table import TEMPLATE_KWARGS

if TYPE_CHECKING:
    from surefoot.frontend.supervision.supervised import SupervisedEngine

_KEYS = "Ctrl-C stops a reply, /clear starts anew, and Ctrl-D or /exit leaves."
_OPTIONS = [
    Option("system_prompt", "TEXT", "The first message", unset="the chat template's"),
    Option("temperature", "T", "0 is greedy", type=float, low=0, high=100, unset="the model's"),
    Option("max_tokens", "N", "Longest reply", type=int, unset="the room left in the context"),
    TEMPLATE_KWARGS,
]
COMMAND = model_command("chat MODEL [options]", f"Chat with a model. {_KEYS}", {"Chat": _OPTIONS})

# A model must not be able to drive the terminal.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def main(arguments: list[str]) -> int:
    logging.getLogger("surefoot").setLevel(logging.WARNING)  # Log lines would break into replies.
    settings = read_settings(COMMAND, arguments)
    own = settings.own
    system = own.pop("system_prompt", None)
    opening = [] if system is None else [{"role": "system", "content": system}]

    from surefoot.frontend.supervision.supervised import SupervisedEngine

    with SupervisedEngine(settings.engine) as engine:
        if not engine.tokenizer.chat_template:
            raise ConfigError(
                f"{settings.engine.model} has no chat template. Choose a model that is tuned for "
                "chat, or give one with --chat-template."
            )
        sampling: dict[str, Any] = {"max_tokens": None} | engine.default_sampling_params | own
        params = SamplingParams(**sampling, output_kind=RequestOutputKind.DELTA)
        _converse(engine, params, opening, settings.server.default_chat_template_kwargs)
    return 0


def _converse(
    engine: "SupervisedEngine",
    params: SamplingParams,
    opening: list[dict[str, str]],
    template_kwargs: dict[str, Any],
) -> None:
    history = opening
    for text in _user_lines():
        if text == "/exit":
            return
        if text == "/clear":
            history = opening
            continue
        messages = [*history, {"role": "user", "content": text}]
        request = Request(Chat(messages, chat_template_kwargs=template_kwargs), params)
        pieces: list[str] = []
        try:
            asyncio.run(_show_reply(engine, request, pieces))
        except KeyboardInterrupt:
            print()
            _remark("Stopped.")
        except (InvalidRequest, RequestFailed) as error:
            _remark(f"{error} (/clear starts anew.)")
            continue
        history = [*messages, {"role": "assistant", "content": "".join(pieces)}]


async def _show_reply(engine: "SupervisedEngine", request: Request, pieces: list[str]) -> None:
    """Also appends the text to `pieces`, so that the caller keeps it after an interrupt."""
    arrivals = []  # When each output came, and the tokens so far.
    with await engine.submit([request]) as stream:
        async for output in stream:
            for reply in output.outputs:
                arrivals.append((perf_counter(), reply.num_tokens))
                pieces.append(reply.text)
                print(_CONTROLS.sub("", reply.text), end="", flush=True)
    print(flush=True)
    (start, first_tokens), (end, tokens) = arrivals[0], arrivals[-1]
    facts = [f"{tokens} token{'s' * (tokens != 1)}"]
    if tokens > first_tokens:
        facts.append(f"{(tokens - first_tokens) / (end - start):.1f} per second")
        facts.append(f"{tokens / reply.num_steps:.2f} per step")
    if reply.finish_reason == "length":
        facts.append("cut at the length limit")
    _remark(", ".join(facts))


def _user_lines() -> Iterator[str]:
    if not sys.stdin.isatty():
        yield from filter(None, map(str.strip, sys.stdin))
        return
    with suppress(ImportError):
        import readline  # Gives input() editing and history.

        readline.parse_and_bind("set enable-bracketed-paste on")  # Pasted lines are one message.
    _remark(_KEYS)
    while True:
        try:
            if text := input("> ").strip():
                yield text
        except (EOFError, KeyboardInterrupt):
            print()
            return


def _remark(text: str) -> None:
    print(f"\x1b[2m{text}\x1b[0m\n" if sys.stderr.isatty() else text, file=sys.stderr)
