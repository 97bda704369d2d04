"""`surefoot bench`"""

import argparse
import os
import signal
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import msgspec
from tqdm import tqdm

from surefoot.bench.measure import measure
from surefoot.bench.prompts import PromptSource, read_prompts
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
from surefoot.core.errors import ConfigError
from surefoot.options.args import size
from surefoot.options.parser import Parser, did_you_mean

_MOST_SECONDS = 1_000_000
_DESCRIPTION = """\
Measure OpenAI-compatible servers, and compare the first with each of the others.

A SERVER is a URL, or a command that is started here, with {port} in place of its port.
NAME= in front names it:

  surefoot bench 'ours=surefoot serve MODEL --port {port}' peer=http://127.0.0.1:8080 \\
      --workload streams=1 --workload streams=16 --workload prompt-tokens=512,output-tokens=1"""


def main(arguments: list[str]) -> int:
    options = _parser().read(arguments)
    targets = [Target.parse(text, f"server{n}") for n, text in enumerate(options.servers, 1)]
    if len({target.name for target in targets}) < len(targets):
        raise ConfigError("Two servers have the same name.")
    if not 0 < options.timeout < _MOST_SECONDS:
        raise ConfigError(f"--timeout must be above 0 and below {_MOST_SECONDS} seconds.")
    workloads = [_workload(text, options) for text in options.workload or [""]]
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
    options: argparse.Namespace,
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


def _workload(text: str, options: argparse.Namespace) -> Workload:
    fields = {field.name: field for field in msgspec.structs.fields(Workload)}
    settings: dict[str, Any] = {k: v for k, v in vars(options).items() if k in fields}
    try:
        for item in filter(None, map(str.strip, text.split(","))):
            key, _, value = item.partition("=")
            name = key.replace("-", "_")
            if name not in fields:
                advice = did_you_mean(key, (name.replace("_", "-") for name in fields))
                raise ConfigError(f"--workload has no setting {key!r}.{advice}")
            settings[name] = size(value) if name.endswith("_tokens") else value
        return msgspec.convert(settings, Workload, strict=False)
    except ConfigError:
        raise
    except ValueError as error:
        problem = str(error).replace("$.", "").replace("_", "-")
        raise ConfigError(f"Bad workload{f' {text!r}' if text else ''}: {problem}.") from None


def _parser() -> Parser:
    parser = Parser("bench", "[NAME=]SERVER ... [options]", _DESCRIPTION)
    parser.add_argument("servers", nargs="+", metavar="SERVER", help=argparse.SUPPRESS)

    work = parser.add_argument_group("workload")
    defaults = Workload()

    def add(flag: str, help: str, **kind: Any) -> None:
        default = getattr(defaults, flag[2:].replace("-", "_"))
        kind = kind or {"type": size, "metavar": "N"}
        help += "" if default is None else f" [{default}]"
        work.add_argument(flag, default=default, help=help, **kind)

    add("--streams", "requests in flight at once")
    add("--requests", "conversations per round [one per stream]")
    add("--rounds", "timed turns per server; a 95%% interval needs 6")
    add("--warmup", "untimed rounds, with short replies")
    add("--output-tokens", "length of each reply")
    add("--ignore-eos", "go on past a reply's natural end", action=argparse.BooleanOptionalAction)
    add("--temperature", "0 is greedy", type=float, metavar="T")
    add("--api", "[chat; completions with --prompt-tokens]", choices=["chat", "completions"])
    add("--prompt-tokens", "pad or cut each prompt to exactly this length")
    add("--max-prompt-tokens", "cut the middle out of longer prompts")
    add("--system-tokens", "length of a system prompt that each round's chats share")
    add("--turns", "user turns in each chat")
    work.add_argument(
        "-w",
        "--workload",
        action="append",
        metavar="KEY=VALUE,...",
        help="one workload: the options above that differ, and name=TITLE; may be repeated",
    )

    run = parser.add_argument_group("run")
    run.add_argument(
        "--prompts", type=Path, metavar="FILE", help="JSON Lines, or a prompt per line [generated]"
    )
    run.add_argument("--seed", type=int, default=0, metavar="N", help="picks the prompts [0]")
    run.add_argument("--json", type=Path, metavar="FILE", help="save all figures and timings")
    run.add_argument("--log-dir", type=Path, metavar="DIR", help="keep started servers' output")
    run.add_argument("--model", metavar="NAME", help="[the first that each server lists]")
    run.add_argument("--api-key", metavar="KEY", help="sent to every server")
    run.add_argument(
        "--timeout",
        type=float,
        default=600,
        metavar="SECONDS",
        help="longest wait for a server to start, or to send more [600]",
    )
    return parser
