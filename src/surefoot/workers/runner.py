"""One model and its KV, in this process."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext

import torch

from surefoot.backends.faults import device_errors
from surefoot.backends.ops import Recurrent
from surefoot.backends.ranks.link import Link
from surefoot.core.batch import Batch, Replay, Step
from surefoot.core.config import EngineConfig, max_rows, scratch_pages, scratch_slots
from surefoot.core.draws import Draw, PendingDraws, Ranking, Report, Score
from surefoot.core.pooling import Pool
from surefoot.models import Model
from surefoot.models.caches import Caches
from surefoot.workers.adapters import Adapters
from surefoot.workers.head_states import StateStore
from surefoot.workers.sizing import CacheSizes

# From this many prompt rows on, skipping most of the last layer saves more than its calls cost.
_PROMPT_ROWS = 16


class LocalRunner:
    """`surefoot.workers.worker.Runner` describes the methods.

    Most rows of a prompt are never projected, and need only their KV from the last layer. So a pass
    over a prompt leaves the rest of that layer to `project`.
    """

    def __init__(
        self,
        model: Model,
        config: EngineConfig,
        sizes: CacheSizes,
        context: int,
        store: StateStore | None = None,
        adapters: Adapters | None = None,
        caches: Caches | None = None,
        tapped: bool = False,
    ) -> None:
        """It uses `caches` if given, which are then another runner's. `tapped` tells a follower
        that rank 0 has a `store`.
        """
        self.vocab_size = model.vocab_size
        self.context = context
        self.asynchronous = model.ops.asynchronous
        self._model = model
        self._backend = model.ops
        self._store = store
        self._adapters = adapters
        rows, eager, scratch = max_rows(config), config.enforce_eager, len(scratch_slots(config))
        self.caches = caches or Caches(
            model.ops, model.keeps, sizes.pages, scratch, sizes.window_pages, sizes.states
        )
        self.recurrent = any(isinstance(k, Recurrent) for kept in model.all_keeps for k in kept)
        layers = self.caches.layers
        if adapters:
            adapters.allow()
        if store:
            self._forward = store.compile(layers, scratch_pages(config) + sizes.pages, rows, eager)
        else:
            self._forward = model.compile(layers, rows, eager)
        self._prompt_forward = None
        # A store may need every row's final state, and only rank 0 pools. A GPU would need a second
        # set of graphs. A self-draft reads no prompts.
        needs_all = store or tapped or (model.pooling and model.shard.group)
        ends_in_mixer = model.stage.is_last and any(model.keeps)
        if ends_in_mixer and not (needs_all or caches or self.asynchronous):
            self._prompt_forward = model.compile_unfinished(layers, rows, eager)
        if adapters:
            self._forward = adapters.applied_to(self._forward)
            self._prompt_forward = self._prompt_forward and adapters.applied_to(
                self._prompt_forward
            )
        self._states = self._logits = torch.empty(0)
        self._unfinished = False
        self._drawn: list[PendingDraws] = []  # Since the last launch.

    def forward(self, batch: Batch) -> None:
        self.launch(Step(batch))

    @device_errors()
    def launch(self, step: Step) -> None:
        last_tokens = self._last_tokens(step.earlier_draws) if step.earlier_draws else None
        self._drawn = []
        batch, forward = step.batch, self._forward
        if self._prompt_forward and sum([len(s.tokens) - 1 for s in batch]) >= _PROMPT_ROWS:
            forward = self._prompt_forward
        self._states, self._unfinished = forward(batch, last_tokens), forward is not self._forward
        if step.outputs:
            self._project(step.outputs)

    @device_errors()
    def expect(self, batch: Batch, inlet: Link) -> Callable[[], None]:
        """Starts to receive a pass's input. Returns what to call just before that pass."""
        inbox = self._model.inbox
        arrival = inlet.expect(sum([span.rows for span in batch]), inbox.width)
        return lambda: inbox.fill(arrival())

    @device_errors()
    def pass_on(self, outlet: Link) -> None:
        """Sends the last pass's result to the next stage."""
        outlet.send(self._states)

    @device_errors()
    def project(self, rows: Sequence[int]) -> None:
        if self._model.stage.is_last:  # Others are asked only by the step that sizes memory.
            self._project(rows)

    def draw(self, draws: Sequence[Draw]) -> PendingDraws:
        self._drawn.append(pending := self._backend.draw(self._logits, draws))
        return pending

    def score(
        self, rows: Sequence[int], tokens: Sequence[int], report: Report
    ) -> list[Score | None]:
        return self._backend.score(self._logits, rows, tokens, report)

    @device_errors()
    def pool(self, asks: Sequence[Pool]) -> list[bytes]:
        model, rows = self._model, [row for ask in asks for row in ask.rows]
        assert model.pooling
        with self._adapters.selected_for(rows) if self._adapters else nullcontext():
            states = model.finish(self._states, rows) if self._unfinished else self._states[rows]
        return model.pooling(states, asks)

    def rank(self, draws: Sequence[Draw], count: int) -> list[Ranking]:
        return self._backend.rank(self._logits, draws, count)

    @device_errors()
    def copy_slots(
        self, sources: Sequence[int], targets: Sequence[int], windowed: bool = False
    ) -> None:
        if caches := self.caches.windowed if windowed else self.caches.paged:
            self._backend.copy_slots(caches, sources, targets)
        if self._store and not windowed:
            self._store.copy_slots(sources, targets)

    @device_errors()
    def replay(self, replays: Sequence[Replay]) -> None:
        if self.caches.recurrent:
            self._backend.replay(self.caches.recurrent, replays)

    def close(self) -> None:
        del self._model, self._backend, self._store, self._adapters, self._drawn
        del self.caches, self._forward, self._prompt_forward, self._states, self._logits

    def _project(self, rows: Sequence[int]) -> None:
        states = self._states
        with self._adapters.selected_for(rows) if self._adapters else nullcontext():
            if self._unfinished:
                states, rows = self._model.finish(states, rows), range(len(rows))
            self._logits = self._model.logits(states, rows)

    def _last_tokens(self, count: int) -> torch.Tensor:
        """The tokens that the step before drew, on every rank's device. Nothing waits for them."""
        device, group = self._backend.device, self._model.shard.group
        if group and group.rank:
            tokens = torch.zeros(count, dtype=torch.int32, device=device)
        else:  # A draw that failed is negative. Its sequence ends, so any token will do.
            tokens = torch.cat([drawn.tokens.to(device) for drawn in self._drawn]).clamp(min=0)
        if group is None:
            return tokens
        # Only rank 0 draws, so a sum is a broadcast. float32 holds any token id exactly.
        total = torch.empty(1, count, device=device)
        group.sum(tokens.float()[None], total)
        return total[0].int()
