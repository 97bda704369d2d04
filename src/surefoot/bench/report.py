"""The results: plain data for `--json`, and Markdown tables for people."""

import platform
from pathlib import Path

import psutil
from msgspec import Struct

from surefoot.bench.figures import Comparison, Estimate, compare_categories, compare_rounds
from surefoot.bench.workload import Round, Workload

# Each figure's label, and the factor into the label's unit.
_ROWS = {
    "time_to_first_token": ("time to first token, ms", 1000),
    "time_per_token": ("time per token, ms", 1000),
    "tokens_per_second": ("tokens/s after the first, per stream", 1),
    "total_tokens_per_second": ("tokens/s in total", 1),
    "tokens_per_step": ("tokens per step", 1),
    "prompt_tokens": ("prompt tokens", 1),
    "cached_tokens": ("of them cached", 1),
    "output_tokens": ("output tokens", 1),
}


class Machine(Struct, frozen=True):
    """The machine that the client runs on, and so every server that it started."""

    cpu: str
    logical_cores: int | None
    memory: int
    system: str


class ServerFacts(Struct):
    source: str
    model: str
    ready_seconds: float | None
    peak_memory: int | None = None


class Result(Struct, frozen=True):
    title: str
    workload: Workload
    overall: Comparison
    categories: dict[str, Comparison]
    rounds: dict[str, list[Round]]

    @classmethod
    def of(cls, workload: Workload, rounds: dict[str, list[Round]]) -> "Result":
        overall, categories = compare_rounds(rounds), compare_categories(rounds)
        return cls(workload.title, workload, overall, categories, rounds)


class Report(Struct, frozen=True):
    machine: Machine
    servers: dict[str, ServerFacts]
    results: list[Result]


def this_machine() -> Machine:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    cpu = next(names, platform.processor() or platform.machine())
    return Machine(cpu, psutil.cpu_count(), psutil.virtual_memory().total, platform.platform())


def describe_result(result: Result) -> str:
    first, *others = names = list(result.rounds)
    header = [*names, *(f"{first} against {other}" for other in others)]
    rows = [[label, *_cells(result.overall, key)] for key, (label, _) in _ROWS.items()]
    parts = [f"## {result.title}", _table([f"median of {result.workload.rounds}", *header], rows)]
    if len(result.categories) > 1:
        has_rate = "tokens_per_second" in result.overall.servers[first]
        key = "tokens_per_second" if has_rate else "time_to_first_token"
        rows = [[name, *_cells(own, key)] for name, own in result.categories.items()]
        parts.append(_table([_ROWS[key][0], *header], rows))
    return "\n\n".join(parts + _warnings(result)) + "\n"


def describe_setup(report: Report) -> str:
    rows = [
        [
            name,
            server.model,
            "" if server.ready_seconds is None else f"{server.ready_seconds:.1f}",
            "" if server.peak_memory is None else f"{server.peak_memory / 1e6:,.0f}",
        ]
        for name, server in report.servers.items()
    ]
    machine = report.machine
    parts = [
        "## Servers",
        _table(["server", "model", "ready after, s", "peak memory, MB"], rows),
        f"Run on {machine.cpu}, {machine.logical_cores} logical cores, "
        f"{machine.memory / 2**30:.0f} GiB.",
    ]
    if len(report.servers) > 1:
        parts.append(
            "A ratio above 1 means that the first server is faster. It is the median of paired\n"
            "ratios, with a 95% interval, or with their range where there are fewer than six."
        )
    return "\n\n".join(parts)


def _warnings(result: Result) -> list[str]:
    workload = result.workload
    warnings = []
    for name, rounds in result.rounds.items():
        replies = [reply for turn in rounds for reply in turn.replies]
        if workload.ignore_eos and any(r.output_tokens != workload.output_tokens for r in replies):
            warnings.append(f"Warning: {name} did not always give {workload.output_tokens} tokens.")
        is_about_caching = workload.turns > 1 or workload.system_tokens
        if not is_about_caching and all(r.cached_tokens > 0.9 * r.prompt_tokens for r in replies):
            warnings.append(f"Warning: {name} had these prompts cached. Use another --seed.")
    return warnings


def _cells(comparison: Comparison, key: str) -> list[str]:
    scale = _ROWS[key][1]
    medians = [
        _number(figures[key].median * scale) if key in figures else ""
        for figures in comparison.servers.values()
    ]
    return medians + [_ratio(figures.get(key)) for figures in comparison.speedups.values()]


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 1000 else f"{value:.4g}" if value >= 100 else f"{value:.3g}"


def _ratio(ratio: Estimate | None) -> str:
    if ratio is None:
        return ""
    if ratio.confidence == 0:
        return f"{ratio.median:.2f}x (one pair)"
    kind = "" if ratio.confidence >= 0.95 else "range "
    return f"{ratio.median:.2f}x ({kind}{ratio.low:.2f} to {ratio.high:.2f})"


def _table(header: list[str], rows: list[list[str]]) -> str:
    rows = [header, *(row for row in rows if any(row[1:]))]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])])
    lines = ([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])] for row in rows)
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
