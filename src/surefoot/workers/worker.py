"""What an engine asks of a worker. Arguments and results are plain data."""

from collections.abc import Sequence
from typing import Protocol, runtime_checkable

from surefoot.core.batch import Batch, Replay, Step
from surefoot.core.draws import Draw, PendingDraws, Ranking, Report, Score
from surefoot.core.messages import EngineInfo
from surefoot.core.orders import WorkerOrder
from surefoot.core.pooling import Pool

# Logits are computed for about this many rows at a time, but a tree is never split.
LOGIT_ROWS = 128


class Ranker(Protocol):
    """One model and its KV, as far as drafting needs them."""

    vocab_size: int
    context: int  # Its rows' positions are below this.
    recurrent: bool  # Whether it has recurrent layers, so that its spans need states.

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
    borrows: bool  # Whether it reads the target's KV, so that its spans need `window_pages`.


@runtime_checkable
class BlockRunner(Ranker, Protocol):
    """A head that guesses a block of tokens in one pass. Each span of `forward` is one block."""

    block_rows: int  # The sequence's last token, and then masks.
    depth: int  # This many of its last rows predict a token each.
    mask_token: int
    has_transitions: bool  # Whether a row's logits also depend on the token before.
    context_share: float  # What a row of `store_context` costs, in rows of `forward`.

    def store_context(self, batch: Batch) -> None:
        """Fill its KV for these tokens, from the states that the target has left for them."""

    def follow(self, rows: Sequence[int], previous: Sequence[int]) -> None:
        """With transitions: compute the logits of some rows of `project`, each after a token."""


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

    def pool(self, asks: Sequence[Pool]) -> list[bytes]:
        """Only for a pooling model. Rank 0 has every row's final state, so it needs no other."""

    def copy_slots(
        self, sources: Sequence[int], targets: Sequence[int], windowed: bool = False
    ) -> None:
        """Copy KV, in the layers under `Span.pages` or in those under `Span.window_pages`."""

    def replay(self, replays: Sequence[Replay]) -> None: ...


class Pipeline(Runner, Protocol):
    """A model in stages. `launch` only starts a step on the earlier ones. `forward` runs them all.

    Steps change the caches in the order of their launches, and so does `copy_slots`. But accepted
    drafts are kept at once, ahead of the steps in flight, since a drafter needs them next. So no
    such step may name a page that they go to.
    """

    def run_last_stage(self) -> None:
        """Of the oldest step in flight. That is then the last pass, for the other methods."""


class Worker(Protocol):
    @property
    def info(self) -> EngineInfo: ...

    @property
    def target(self) -> Runner:
        """With several stages, it is a `Pipeline`."""

    @property
    def draft(self) -> Runner | None: ...

    @property
    def head(self) -> HeadRunner | BlockRunner | None: ...

    def control(self, order: WorkerOrder) -> None:
        """Every rank carries it out, or none does and this raises."""

    def has_adapter(self, digest: str) -> bool: ...

    def progress(self) -> int:
        """A count that rises with every op. Any thread may read it at any time."""

    def close(self) -> None: ...
