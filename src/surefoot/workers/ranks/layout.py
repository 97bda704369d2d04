"""Which stage each rank belongs to, and whom it is connected with.

Stages take their ranks in turn, from the last stage to the first. So rank 0, which samples and
drafts, is where the logits are. A stage's ranks form a group, and its first rank has the links.
"""

import os
from collections.abc import Callable, Sequence
from typing import NamedTuple

from msgspec import Struct

from surefoot.backends.ops import Backend
from surefoot.backends.ranks import Group, RankSpec, open_group
from surefoot.backends.ranks.distributed import DistributedGroup
from surefoot.backends.ranks.group import Address
from surefoot.backends.ranks.link import Link
from surefoot.models.stage import Stage


class Seat(Struct):
    rank: int
    stage: Stage
    group: RankSpec | None = None
    inlet: RankSpec | None = None  # From the stage before.
    outlet: RankSpec | None = None


class Connections(NamedTuple):
    group: Group | None = None
    inlet: Link | None = None
    outlet: Link | None = None


def assign_seats(
    stages: Sequence[Stage], hosts: Sequence[str], new_rendezvous: Callable[[], Address]
) -> list[Seat]:
    """`hosts` has the address of each rank."""
    size = len(hosts) // len(stages)
    seats = [Seat(rank, stages[~(rank // size)]) for rank in range(len(hosts))]

    def specs(ranks: Sequence[int], may_share: bool) -> list[RankSpec]:
        address, shared = new_rendezvous(), may_share and len({hosts[r] for r in ranks}) == 1
        return [RankSpec(i, len(ranks), address, hosts[r], shared) for i, r in enumerate(ranks)]

    for first in range(0, len(hosts), size):
        if size > 1:
            ranks = range(first, first + size)
            group = specs(ranks, os.environ.get("SUREFOOT_SHARED_MEMORY") != "0")
            for rank, spec in zip(ranks, group, strict=True):
                seats[rank].group = spec
        if first:
            seats[first - size].inlet, seats[first].outlet = specs([first - size, first], False)
    return seats


def connect(seat: Seat, backend: Backend, watch: Callable[[Group], None]) -> Connections:
    """Returns once all of the rank's partners have come. `watch` is as in `open_group`."""

    def link(spec: RankSpec) -> Link:
        pair = open_group(spec, backend, watch)
        assert isinstance(pair, DistributedGroup)
        return Link(pair, backend.device)

    return Connections(
        open_group(seat.group, backend, watch) if seat.group else None,
        link(seat.inlet) if seat.inlet else None,
        link(seat.outlet) if seat.outlet else None,
    )
