"""Requests that were submitted together."""

import itertools
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from surefoot.core.messages import Constraints, EngineInfo
from surefoot.frontend.requests.size_limit import SizeLimit
from surefoot.frontend.requests.state import RequestState

MAX_GRAMMAR_CHARACTERS = 2**18  # Of a group's running sequences. Compiled, about 100 MiB.

_ids = itertools.count()


class WeightsId(NamedTuple):
    version: str = "default"
    fingerprint: str = ""


class RequestGroup:
    """The scheduler gives its requests one turn between them."""

    def __init__(
        self,
        requests: Sequence[RequestState],
        info: EngineInfo,
        size_limit: SizeLimit | None = None,
        interval: int = 1,
    ) -> None:
        self.id = next(_ids)
        self.requests = requests
        self.size_limit = size_limit
        self.interval = interval  # The fewest tokens in a delta, except in the first and the last.
        self.unfinished = len(requests)
        self.weights = WeightsId()  # The latest that have served it.
        self.with_output: dict[RequestState, None] = {}  # An ordered set.
        by_priority = sorted(requests, key=lambda request: request.submit.priority)
        self.unsent = deque((each, sample) for each in by_priority for sample in each.samples)
        # How many more sequences the engines may be sent. They get no more than could soon run:
        # each copy of a prompt costs them memory, and a small request can ask for very many.
        self.room = 2 * info.config.max_running
        constraints = (each.submit.constraints for each in requests)
        grammars = {c.id: len(c.grammar or "") for c in constraints if isinstance(c, Constraints)}
        if len(grammars) > 1 and sum(grammars.values()) > MAX_GRAMMAR_CHARACTERS:
            self.room = min(self.room, MAX_GRAMMAR_CHARACTERS // max(grammars.values()) or 1)
        self.max_constraints = self.room  # How many of its `Constraints` an engine keeps.
