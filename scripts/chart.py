"""Draws throughput against load from a benchmark's results. Needs matplotlib.

    python scripts/chart.py results.json docs/load.svg TITLE

It takes the greedy workloads of `surefoot bench --json` that have no set prompt length.
"""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt


def main(source: str, target: str, title: str) -> None:
    results = [
        result
        for result in json.loads(Path(source).read_text())["results"]
        if not (result["workload"]["temperature"] or result["workload"]["prompt_tokens"])
    ]
    streams = [result["workload"]["streams"] for result in results]
    plt.rcParams["svg.fonttype"] = "none"
    figure, axes = plt.subplots(figsize=(6.4, 3.8), layout="constrained")
    for server in results[0]["overall"]["servers"]:
        rates = [r["overall"]["servers"][server]["total_tokens_per_second"] for r in results]
        median, low, high = ([rate[key] for rate in rates] for key in ("median", "low", "high"))
        axes.plot(streams, median, marker="o", markersize=4, label=server)
        axes.fill_between(streams, low, high, alpha=0.12)
    axes.set(xscale="log", xlabel="Streams", ylabel="Output tokens per second", title=title)
    axes.set_xticks(streams, map(str, streams))
    axes.set_ylim(bottom=0)
    axes.minorticks_off()
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(target)


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    main(*sys.argv[1:])
