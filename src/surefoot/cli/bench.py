"""`surefoot bench`"""

import os
import signal
import sys
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import msgspec
from tqdm import tqdm

from surefoot.bench.measure import measure
from surefoot.bench.prompts import PromptSource
from surefoot.bench.report import (
    Report,
    Result,
    ServerFacts,
    describe_result,
    describe_setup,
    this_machine,
)
from surefoot.bench.servers import Target, open_server
from surefoot.bench.workload import Workload
from surefoot.cli.command import Command, defaults
from surefoot.core.errors import ConfigError
from surefoot.options.option import Option, with_fields
from surefoot.options.values import did_you_mean, parse
from surefoot.system.prompt_files import read_prompts

_DESCRIPTION = """\
Measure OpenAI-compatible servers, and compare the first with each of the others.

A SERVER is a URL, or a command that is started here, with {port} in place of its port.
NAME= in front names it:

  surefoot bench 'ours=surefoot serve MODEL --port {port}' peer=http://127.0.0.1:8080 \\
      --workload streams=1 --workload streams=16 --workload prompt-tokens=512,output-tokens=1"""

# fmt: off
_WORKLOAD = with_fields(Workload, [
    Option("streams", "N", "Requests in flight at once"),
    Option("requests", "N", "Conversations in a round", unset="one per stream"),
    Option("rounds", "N", "Timed turns for each server; a 95% interval needs 6"),
    Option("warmup", "N", "Untimed rounds, with generated prompts and short replies", low=0),
    Option("output_tokens", "N", "Length of each reply"),
    Option("ignore_eos", "", "Let replies end by themselves"),
    Option("temperature", "T", "0 is greedy", low=0),
    Option("api", "API", "chat or completions", unset="chat; completions with --prompt-tokens"),
    Option("prompt_tokens", "N", "Cut each prompt's middle, or pad its front, to this length"),
    Option("max_prompt_tokens", "N", "Only cut"),
    Option("system_tokens", "N", "Length of a system prompt that a round's chats share", low=0),
    Option("turns", "N", "User turns in a chat; later ones carry the server's earlier replies"),
])
_RUN = [
    Option("workload", "KEY=VALUE,...",
           "One workload: the options above that differ, and name=TITLE. It may be repeated",
           type=list[str], also="-w", repeats=True),
    Option("prompts", "FILE", "A prompt on each line, JSON Lines, or CSV", unset="generated"),
    Option("seed", "N", "Picks the prompts", type=int, default=0, low=-(2**63), high=2**64 - 1),
    Option("json", "FILE", "Save all figures and timings"),
    Option("log_dir", "DIR", "Keep the output of the servers that are started"),
    Option("model", "NAME", "Sent to every server", unset="the first that each lists"),
    Option("api_key", "KEY", "Sent to every server", secret=True),
    Option("timeout", "SECONDS", "Longest wait for a server to start, or to send more", type=float,
           default=600.0, low=0.001, high=10**6),
]
# fmt: on
COMMAND = Command(
    "bench [NAME=]SERVER... [options]",
    _DESCRIPTION,
    {"Workload": _WORKLOAD, "Run": _RUN},
    positional=Option("servers", "SERVER", type=list[str]),
)


def main(arguments: list[str]) -> int:
    given = defaults(_WORKLOAD + _RUN) | COMMAND.read(arguments)
    for name in ("prompts", "json", "log_dir"):
        given[name] = Path(given[name]) if given[name] else None
    if "servers" not in given:
        raise ConfigError("bench needs a SERVER: a URL, or a command with {port}.")
    options = SimpleNamespace(**given)
    targets = [Target.parse(text, f"server{n}") for n, text in enumerate(options.servers, 1)]
    if len({target.name for target in targets}) < len(targets):
        raise ConfigError("Two servers have the same name.")
    workloads = [_workload(text, given) for text in options.workload or [""]]
    prompts = PromptSource(read_prompts(options.prompts) if options.prompts else [], options.seed)
    if options.json and (options.json.is_dir() or not os.access(options.json.parent, os.W_OK)):
        raise ConfigError(f"Cannot write {options.json}.")

    # Unwind as on Ctrl-C, so that the servers are stopped.
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    _run(targets, workloads, prompts, options)
    return 0


def _run(
    targets: list[Target],
    workloads: list[Workload],
    prompts: PromptSource,
    options: SimpleNamespace,
) -> None:
    report = Report(this_machine(), servers={}, results=[])
    turns = len(targets) * sum(workload.warmup + workload.rounds for workload in workloads)
    with tqdm(total=turns, unit="turn", leave=False) as progress, ExitStack() as stack:
        servers = []
        for target in targets:
            progress.set_description(f"waiting for {target.name}")
            opened = open_server(
                target,
                model=options.model,
                api_key=options.api_key,
                timeout=options.timeout,
                logs=options.log_dir,
            )
            servers.append(server := stack.enter_context(opened))
            facts = ServerFacts(target.source, server.client.model, server.ready_seconds)
            report.servers[target.name] = facts
        # Each result goes out as soon as it is known, so a later failure loses none.
        for workload in workloads:
            progress.set_description(workload.title)
            result = Result.of(workload, measure(servers, workload, prompts, progress.update))
            report.results.append(result)
            for server in servers:
                report.servers[server.client.name].peak_memory = server.peak_memory
            if options.json:
                options.json.write_bytes(msgspec.json.format(msgspec.json.encode(report)) + b"\n")
            progress.write(describe_result(result))
            sys.stdout.flush()
    print(describe_setup(report))


def _workload(text: str, given: dict[str, Any]) -> Workload:
    """The workload that the flags describe, changed by the settings of one `--workload`."""
    options = {option.name: option for option in (*_WORKLOAD, Option("name"))}
    settings = {option.name: given[option.name] for option in _WORKLOAD}
    try:
        for item in filter(None, map(str.strip, text.split(","))):
            key, _, value = item.partition("=")
            if not (option := options.get(key.replace("-", "_"))):
                advice = did_you_mean(key, (name.replace("_", "-") for name in options))
                raise ConfigError(f"There is no setting {key!r}.{advice}")
            settings[option.name] = parse(option, key, value)
        return Workload(**settings)
    except (ConfigError, ValueError) as error:
        raise ConfigError(f"Bad workload{f' {text!r}' if text else ''}: {error}") from None
