"""What an engine asks of a worker. Arguments and results are plain data."""

from collections.abc import Sequence
from typing import Protocol

from surefoot.core.batch import PAGE_SIZE, Batch, Step, pages_for
from surefoot.core.config import EngineConfig
from surefoot.core.draws import Draw, PendingDraws, Ranking, Report, Score
from surefoot.core.messages import EngineInfo

# Logits are computed for about this many rows at a time, but a tree is never split.
LOGIT_ROWS = 128


def max_draft_rows(config: EngineConfig) -> int:
    """The most draft rows in a step. They come on top of `max_num_batched_tokens`."""
    return max(256, config.speculative_num_draft_tokens or 0) if config.speculation else 0


def max_rows(config: EngineConfig) -> int:
    return config.max_num_batched_tokens + max_draft_rows(config)


def kv_pages(config: EngineConfig, pages: int) -> int:
    """The size of each model's KV, for a pool of `pages`."""
    return pages + pages_for(max_draft_rows(config))


def scratch_slots(config: EngineConfig, pages: int) -> range:
    """The slots that draft rows write. They follow the pool's pages, in each model's KV."""
    return range(pages * PAGE_SIZE, kv_pages(config, pages) * PAGE_SIZE)


class Ranker(Protocol):
    """One model and its KV, as far as drafting needs them."""

    vocab_size: int
    context: int  # Its rows' positions are below this.

    def forward(self, batch: Batch) -> None:
        """Run a pass, and keep its final states until the next."""

    def project(self, rows: Sequence[int]) -> None:
        """Compute logits for these rows of the last pass.

        Draws number these logits from zero. They last until any runner projects again.
        """

    def rank(self, draws: Sequence[Draw], count: int) -> list[Ranking]: ...


class HeadRunner(Ranker, Protocol):
    """A draft head. A chain's rows read the target's states, and a branch reads its parent's, which
    must have been projected. All rows of a pass are in one stage: their depth, or the last stage.
    """

    stages: int
    depth: int | None  # The most tokens that it guesses ahead, if it has such a limit.
    attends: bool  # If not, it has no KV, and need not read earlier tokens.


class Runner(Ranker, Protocol):
    """One model and its KV."""

    asynchronous: bool  # Whether calls only queue work on a device, as on a GPU.

    def launch(self, step: Step) -> None:
        """`forward`, and then `project` if the step has outputs."""

    def draw(self, draws: Sequence[Draw]) -> PendingDraws:
        """The worker keeps the tokens drawn since `launch`, for the next step's placeholders."""

    def score(
        self, rows: Sequence[int], tokens: Sequence[int], report: Report
    ) -> list[Score | None]: ...

    def copy_slots(self, sources: Sequence[int], targets: Sequence[int]) -> None: ...


class Worker(Protocol):
    @property
    def info(self) -> EngineInfo: ...

    @property
    def target(self) -> Runner: ...

    @property
    def draft(self) -> Runner | None: ...

    @property
    def head(self) -> HeadRunner | None: ...

    def progress(self) -> int:
        """A count that rises with every op. Any thread may read it at any time."""

    def close(self) -> None: ...
