"""What the recurrent kernels need to know of a batch or of a replay: one array of int32.

A scan takes a state through some steps, one token each, and saves it on the way. There are two
lists of scans. CHAINS has each span's chain, or each replay. PATHS covers the trees with paths from
a root to a leaf, which start from the state that CHAINS has saved, and save nothing.

The array holds a header, the steps, the saves and the two lists. Step `r` is that of row `r`.
"""

from array import array
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from surefoot.backends.cuda.metadata import Integers, tree_paths
from surefoot.core.batch import ZERO_STATE, Batch, Replay, Span

# In the header: each list's offset and length, the rows without the padding, and the saves' offset.
CHAINS, PATHS, ROWS, SAVES, HEADER = 0, 2, 4, 5, 6
NO_SLOT = -1


class Step(NamedTuple):
    source: int  # Of its inputs: a row of this pass, or `~slot` for a scratch slot.
    parent: int  # The step before it. If that lies before the pass, `ZERO_STATE - 1 - state`.
    slot: int = NO_SLOT  # The scratch slot where a draft row stores its inputs.


class Save(NamedTuple):
    steps: int  # How many the scan has taken by then.
    slot: int  # NO_SLOT only marks the scan's end.


class Scan(NamedTuple):
    state: int
    first_step: int
    first_save: int
    saves: int  # The last is at its end.


_STEP, _SAVE, _SCAN = (len(kind._fields) for kind in (Step, Save, Scan))


def batch_scans(batch: Batch, rows: int) -> Integers:
    """Only draft rows are visited one by one."""
    scans, row, chains = _Scans(rows), 0, []
    for span in batch:
        count = len(span.tokens)
        if count:
            scans.steps[row * _STEP + 1] = ZERO_STATE - 1 - span.state
            chains.append((-count, row, span))
        if span.branches:
            scans.add_tree(span, row + count)
        row += count + len(span.branches)
    # Programs take the scans round-robin, so the longest go first.
    for minus_count, row, span in sorted(chains):
        saves = span.saves
        if not saves or saves[-1][0] < -minus_count:
            saves = [*saves, (-minus_count, NO_SLOT)]
        scans.chains.extend([span.state, row, len(scans.saves) // _SAVE, len(saves)])
        for save in saves:
            scans.saves.extend(save)
    return scans.joined()


def replay_scans(replays: Sequence[Replay]) -> Integers:
    scans = _Scans(0)
    for replay in replays:
        sources = [~slot for slot in replay.slots]
        scans.add(scans.chains, replay.state, sources, ZERO_STATE - 1 - replay.state, replay.state)
    return scans.joined()


class _Scans:
    def __init__(self, rows: int) -> None:
        """Each row's step starts out as that of a row inside a chain."""
        self._rows, steps = rows, np.full((rows, _STEP), NO_SLOT, np.int32)
        steps[:, 0], steps[:, 1] = np.arange(rows), np.arange(-1, rows - 1)
        self.steps = array("i", steps.tobytes())
        self.saves, self.chains, self.paths = array("i"), array("i"), array("i")

    def add(
        self, scans: "array[int]", state: int, sources: list[int], parent: int, save: int = NO_SLOT
    ) -> None:
        """Append a scan with steps of its own, to one of the lists."""
        scans.extend(Scan(state, len(self.steps) // _STEP, len(self.saves) // _SAVE, 1))
        self.saves.extend(Save(len(sources), save))
        for source in sources:
            self.steps.extend(Step(source, parent))
            if source >= 0:
                self.steps[source * _STEP + 1] = parent
            parent = len(self.steps) // _STEP - 1

    def add_tree(self, span: Span, first_row: int) -> None:
        state, root = span.state, ZERO_STATE - 1 - span.state
        if span.tokens:
            count, state = span.saves[-1] if span.saves else (0, 0)
            assert count == len(span.tokens), "branches need the state at their chain's end"
            root = first_row - 1
        rows = {branch.slots[-1]: row for row, branch in enumerate(span.branches, first_row)}
        for slot, row in rows.items():
            self.steps[row * _STEP + 2] = slot
        for _, slots in tree_paths(span, first_row):
            self.add(self.paths, state, [rows.get(slot, ~slot) for slot in slots], root)

    def joined(self) -> Integers:
        saves_at = HEADER + len(self.steps)
        chains_at = saves_at + len(self.saves)
        paths_at = chains_at + len(self.chains)
        header = chains_at, len(self.chains) // _SCAN, paths_at, len(self.paths) // _SCAN
        parts = self.steps + self.saves + self.chains + self.paths
        return np.asarray(array("i", [*header, self._rows, saves_at]) + parts)
