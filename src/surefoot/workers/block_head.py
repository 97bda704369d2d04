"""A head that guesses whole blocks, and its KV, in this process."""

from collections.abc import Sequence

import torch

from surefoot.backends.faults import device_errors
from surefoot.core.batch import Batch
from surefoot.core.config import EngineConfig
from surefoot.models.heads.block import BLOCK, CONTEXT, BlockHead
from surefoot.models.heads.transitions import Follow
from surefoot.workers.head import LocalHead
from surefoot.workers.head_states import StateStore, own_slots


class LocalBlockHead(LocalHead):
    """`surefoot.workers.worker.BlockRunner` describes the methods."""

    _head: BlockHead
    depth: int

    def __init__(
        self, head: BlockHead, store: StateStore, config: EngineConfig, pages: int, context: int
    ) -> None:
        # As in vLLM and SGLang, a limit on the draft shortens the block.
        nodes = config.speculative_num_draft_tokens
        limits = head.depth, config.num_speculative_tokens, nodes and nodes - 1
        head.depth = min(filter(None, limits))
        super().__init__(head, store, (), config, pages, context)
        self.block_rows, self.mask_token = head.block_rows, head.settings.mask_token_id
        self.has_transitions, self.context_share = bool(head.transitions), head.context_share
        self._no_states = torch.empty(0, head.hidden_size, device=head.ops.device)
        self._follow: Follow | None = None

    @device_errors()
    def store_context(self, batch: Batch) -> None:
        self._passes[CONTEXT](batch, self._store.read(own_slots(batch)))

    @device_errors()
    def forward(self, batch: Batch) -> None:
        self._result = self._passes[BLOCK](batch, self._no_states)

    @device_errors()
    def project(self, rows: Sequence[int]) -> None:
        head, states = self._head, self._result.index_select(0, self._store.index(rows))
        logits = head.logits(BLOCK, states)
        self._logits = self._by_token(logits)
        self._follow = head.transitions.bind(states, logits) if head.transitions else None

    @device_errors()
    def follow(self, rows: Sequence[int], previous: Sequence[int]) -> None:
        assert self._follow
        index = self._store.index
        self._logits = self._by_token(self._follow(index(rows), index(previous)))

    def close(self) -> None:
        super().close()
        self._follow = None
