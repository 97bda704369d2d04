"""Draws the first server's speed over the best other's, from `surefoot bench --json` files.

    python scripts/chart.py CHART.svg TITLE PANEL/SERIES=results.json ...

Each workload gets a row, and several files may share a series. Needs matplotlib.
"""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt
from matplotlib.figure import Figure


def leads(result: dict) -> dict[str, float]:
    """The first server's speed over the best other's, in the figures that the workload is about."""
    workload = result["workload"]
    name, prompt = workload["name"], workload["prompt_tokens"]
    if workload["streams"] > 1:
        keys = {name: "total_tokens_per_second"}
    elif prompt:
        keys = {f"{prompt:,}-token prompt": "time_to_first_token"}
        if workload["output_tokens"] > 1:
            keys[f"Decoding at {prompt:,}"] = "tokens_per_second"
    else:
        keys = {name: "tokens_per_second"}
    speedups = result["overall"]["speedups"].values()
    return {row: min(own[key]["median"] for own in speedups) for row, key in keys.items()}


def draw_peers(*sources: str) -> Figure:
    panels: dict[str, dict[str, dict[str, float]]] = {}
    for source in sources:
        label, _, path = source.partition("=")
        panel, _, series = label.partition("/")
        own = panels.setdefault(panel, {}).setdefault(series, {})
        for result in json.loads(Path(path).read_text())["results"]:
            for row, lead in leads(result).items():
                own[row] = min(lead, own.get(row, lead))
    rows = list(dict.fromkeys(r for panel in panels.values() for s in panel.values() for r in s))

    figure = plt.figure(figsize=(8, 1 + 0.42 * len(rows)), layout="constrained")
    grid = figure.subplots(1, len(panels), sharex=True, sharey=True, squeeze=False)[0]
    for axes, (title, panel) in zip(grid, panels.items(), strict=True):
        height = 0.84 / len(panel)
        for index, (series, own) in enumerate(panel.items()):
            places = [rows.index(row) + (index + 0.5) * height - 0.42 for row in own]
            bars = axes.barh(places, list(own.values()), height, label=series)
            axes.bar_label(bars, fmt="%.2f", padding=2, fontsize=7)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set(title=title, ylim=(len(rows) - 0.5, -0.5), xmargin=0.1)
        axes.set_yticks(range(len(rows)), rows)
    grid[0].legend(loc="upper right", frameon=False)
    return figure


if __name__ == "__main__":
    if len(sys.argv) < 4:
        sys.exit(__doc__)
    target, title, *sources = sys.argv[1:]
    plt.rcParams.update(
        {"svg.fonttype": "none", "axes.spines.top": False, "axes.spines.right": False}
    )
    chart = draw_peers(*sources)
    chart.suptitle(title)
    chart.savefig(target)
