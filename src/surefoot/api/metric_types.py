"""What `LLM.get_metrics` returns, in the shapes of vLLM's metrics reader."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate

from surefoot.core.messages import EngineInfo
from surefoot.frontend.requests import stats as totals
from surefoot.frontend.requests.metrics import families


@dataclass
class Metric:
    name: str
    labels: dict[str, str]


@dataclass
class Counter(Metric):
    value: int


@dataclass
class Gauge(Metric):
    value: float


@dataclass
class Vector(Metric):
    """One counter for each position in a draft."""

    values: list[int]


@dataclass
class Histogram(Metric):
    count: int
    sum: float
    buckets: dict[str, int]  # Cumulative counts by upper bound. The last is "+Inf".


def snapshot(stats: totals.Stats, info: EngineInfo, replica: int) -> Iterator[Metric]:
    common = {"model_name": info.config.model, "engine": str(replica)}
    for name, kind, _, series in families(stats, info):
        if "position" in series[0][0]:
            counts = [count for _, count in series if isinstance(count, int)]
            yield Vector(name, dict(common), counts)
            continue
        for labels, value in series:
            if isinstance(value, totals.Histogram):
                bounds = [*(str(float(bound)) for bound in value.bounds), "+Inf"]
                buckets = dict(zip(bounds, accumulate(value.counts), strict=True))
                yield Histogram(name, common | labels, buckets["+Inf"], value.sum, buckets)
            elif kind == "counter":
                yield Counter(name, common | labels, int(value))
            else:
                yield Gauge(name, common | labels, value)
