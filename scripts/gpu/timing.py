"""Clocks, and the profile by kernel."""

import json
import statistics
import tempfile
import time
from collections import Counter
from pathlib import Path

import torch
from shapes import DEVICE
from torch.profiler import ProfilerActivity, profile

_PROFILE_LINES = 10


def wait():
    if DEVICE == "cuda":
        torch.cuda.synchronize()


def once(work):
    wait()
    started = time.perf_counter()
    work()
    wait()
    return time.perf_counter() - started


def seconds(work, repeats):
    """The median, after one run that compiles and warms up."""
    work()
    return statistics.median(once(work) for _ in range(repeats))


def bandwidth(repeats):
    """Bytes read and written per second, in a copy that is far larger than any cache."""
    size = 2**30 if DEVICE == "cuda" else 2**20
    source = torch.randint(256, [size], dtype=torch.uint8, device=DEVICE)
    target = torch.empty_like(source)
    return 16 * size / seconds(lambda: [target.copy_(source) for _ in range(8)], repeats)


def print_profile(title, work, steps):
    """Kernels overlap, so each is charged the time by which it outlasts those before it.

    A kernel is listed once for each grid, which tells the matrices apart. The interpreter has no
    kernels, so there torch's own operations are listed.
    """
    on_gpu = DEVICE == "cuda"
    with profile(activities=[ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU]) as trace:
        once(work)
    with tempfile.TemporaryDirectory() as folder:
        trace.export_chrome_trace(f"{folder}/trace.json")
        events = json.loads(Path(folder, "trace.json").read_text())["traceEvents"]
    events = [event for event in events if event.get("cat") == ("kernel" if on_gpu else "cpu_op")]
    if not events:
        print(f"{title}: the profiler saw no kernels.")
        return

    micros, launches, reached = Counter(), Counter(), min(event["ts"] for event in events)
    for event in sorted(events, key=lambda event: event["ts"]):
        name = f"{event['name'][:40]} {event['args'].get('grid', '')}"
        start, end = max(event["ts"], reached), max(event["ts"] + event["dur"], reached)
        micros["(between kernels)"] += start - reached
        micros[name] += end - start
        launches[name] += 1
        reached = end
    print(f"{title}: {micros.total() / steps:.0f} us a step, by kernel and grid")
    for name, spent in micros.most_common(_PROFILE_LINES):
        each = (
            f"{launches[name] / steps:.3g} x {spent / launches[name]:.1f} us"
            if launches[name]
            else ""
        )
        print(f"  {spent / micros.total():6.1%}  {name:<36} {each}")
