"""A network of transformers, as a `Model`."""

import dataclasses
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any, Self

import torch
import transformers
from msgspec.structs import replace
from torch import Tensor

from surefoot.backends.ops import Backend, Matrix, Pass, Rows
from surefoot.checkpoints import Checkpoint
from surefoot.checkpoints.files import printable
from surefoot.core.batch import Batch
from surefoot.core.errors import CheckpointError, ConfigError
from surefoot.models.caches import Kept, LayerCaches, Paged
from surefoot.models.generic import network, weights
from surefoot.models.generic.check import Findings, examine, last_dependent_layer
from surefoot.models.generic.network import Unservable
from surefoot.models.generic.stages import find_layers, only, tapping
from surefoot.models.generic.substitutes import Parts, Substitutes
from surefoot.models.layers.rope import warn_of_long_frequencies
from surefoot.models.loader import AbsentLoader, Loader
from surefoot.models.model import FINAL, Config, Count, Length, Model, Size, parse_config
from surefoot.models.partition import Outline
from surefoot.models.stage import Inbox

logger = logging.getLogger(__name__)

_SIZES = (
    *("vocab_size", "hidden_size", "num_hidden_layers"),
    *("num_attention_heads", "max_position_embeddings"),
)


class GenericConfig(Config, kw_only=True):
    path: str
    architecture: str
    settings: dict[str, Any]  # All of config.json.
    vocab_size: Size
    hidden_size: Size = 1
    num_hidden_layers: Count = 1
    num_attention_heads: Count = 1
    max_position_embeddings: Length = 2048
    findings: Any = None

    def context_length(self) -> int:
        return self.max_position_embeddings

    def max_ranks(self) -> int:
        return self.num_attention_heads

    @torch.no_grad()
    def logit_scale_and_cap(self) -> tuple[float, float | None]:
        found: Findings = self.checked(self.context_length()).findings
        return found.halves.logit_scale_and_cap()

    def checked(self, max_model_len: int) -> "GenericConfig":
        with _refusing(self.path, self.architecture), torch.no_grad():
            built = network.build(self.architecture, self.settings, max_model_len)
            return replace(self, findings=examine(built, max_model_len))


class Generic(Model):
    """Its passes are never recorded, since torch computes between the backend's ops."""

    @classmethod
    def read_config(cls, checkpoint: Checkpoint) -> GenericConfig:
        settings, path = checkpoint.config, str(checkpoint.config_path)
        name = network.class_name(settings.get("model_type"), checkpoint.architectures)
        with _refusing(path, str(name)):
            text = network.parse_settings(settings).get_text_config()
            sizes = {key: size for key in _SIZES if (size := getattr(text, key, None) or 0) > 0}
            own = {"path": path, "architecture": name, "settings": settings}
            return parse_config(checkpoint, sizes | own, GenericConfig)

    @classmethod
    @torch.no_grad()
    def outline(cls, config: GenericConfig, load: AbsentLoader, max_model_len: int) -> Outline:
        found: Findings = config.checked(max_model_len).findings
        count = config.num_hidden_layers
        layers = find_layers(found.network, count)
        sizes, tied = [1] * count, count - 1
        if len(layers) == len(found.attentions):
            sizes = [sum(each.numel() for each in layer.parameters()) for layer in layers]
            with _refusing(config.path, config.architecture):
                tied = last_dependent_layer(found, layers, max_model_len)
        reason = "transformers' code passes more than one state from layer to layer"
        ties = dict.fromkeys(range(1, tied + 1), reason)
        return Outline.of(sizes, found.vocab_size, found.hidden_size, ties)

    def __init__(self, config: GenericConfig, load: Loader, max_model_len: int) -> None:
        found: Findings = config.findings
        self.ops, self.shard, self._halves = load.backend, load.shard, found.halves
        self.vocab_size, self.hidden_size = found.vocab_size, found.hidden_size
        self.layers, self._attentions = config.num_hidden_layers, found.attentions
        self.stage, self.inbox = load.stage, Inbox(load.stage, load.shard, load.backend)
        self._layers, self._tuples = find_layers(found.network, self.layers), found.tuples
        with _refusing(config.path, config.architecture):
            names = weights.StoredNames(found.network, load)
            self.embedding, self.head = weights.load_tables(found.network, names, load)
            self._parts = weights.load_parts(found, names, load, self._layers)
        if self.shard.rank == 0 and self.stage.is_last:
            _announce(config.architecture, found.same_bits and self.ops.device.type == "cpu")
            modules = (module for _, module in network.text_modules(found.network))
            ropes = chain.from_iterable(map(network.short_contexts, modules))
            warn_of_long_frequencies(ropes, max_model_len)

    @classmethod
    def load_tables(cls, config: GenericConfig, load: Loader) -> tuple[Matrix, Matrix]:
        built = network.build(config.architecture, config.settings, config.context_length())
        return weights.load_tables(built, weights.StoredNames(built, load), load)

    @property
    def all_keeps(self) -> list[tuple[Kept, ...]]:
        return [
            (Paged(len(self.shard.own_heads(a.heads, a.kv_heads)[1]), a.head_dim, a.window),)
            for a in self._attentions
        ]

    def with_ops(self, ops: Backend) -> Self:
        twin = super().with_ops(ops)
        twin._parts = dataclasses.replace(self._parts, ops=ops)
        return twin

    def embed(self, rows: Rows) -> Tensor:
        return self.shard.embed(self.ops, self.embedding, self.vocab_size, rows)

    def compile(
        self, caches: Sequence[LayerCaches], max_rows: int, eager: bool, taps: Sequence[int] = ()
    ) -> Pass:
        stage, table, device = self.stage, self._parts.table, self.ops.device
        if taps and not (self._layers and table.shape[1] == self.hidden_size):
            raise ConfigError("A draft head cannot read this model's layers. Use a draft model.")
        kv = [cache for own in caches for cache in own]
        watched = self._layers if taps or not stage.is_last else []
        rows: Rows = None
        received: dict[int, Tensor] = {}

        def begin(own: Rows) -> Tensor:
            nonlocal rows, received
            rows = own  # The backend's form of the batch, which lasts until its next pass.
            received = self.inbox.read(own)
            return self.embed(own) if stage.is_first else received[stage.first]

        first_states = self.ops.compile(begin, max_rows, eager=True)

        @torch.inference_mode()
        def run(batch: Batch, last_tokens: Tensor | None = None) -> Tensor:
            x = first_states(batch, last_tokens)
            embedded = x if stage.is_first else x.new_zeros(len(x), table.shape[1])
            tokens, positions = _inputs(batch, last_tokens, device)
            with (
                tapping(watched) as tapped,
                only(stage, self._layers, self._tuples, x),
                Substitutes(self._parts, embedded, rows, kv),
            ):
                tapped[FINAL] = self._halves.states(tokens, positions)
            states = {tap: each.flatten(1) for tap, each in (tapped | received).items()}
            if stage.end is not None:
                return self.inbox.outgoing(states.pop(stage.end), states)
            return torch.cat([states[tap] for tap in (FINAL, *taps)], 1)

        return run

    def compile_unfinished(self, caches: Sequence[LayerCaches], max_rows: int, eager: bool) -> Pass:
        """transformers' layers cannot stop half way."""
        return self.compile(caches, max_rows, eager)

    def finish(self, unfinished: Tensor, rows: Sequence[int]) -> Tensor:
        return unfinished[list(rows)]

    @torch.inference_mode()
    def logits(self, states: Tensor, rows: Sequence[int]) -> Tensor:
        if not rows:
            return super().logits(states, rows)
        picked = states[_upload(list(rows), states.device), None]
        weight = self._halves.whole.get_output_embeddings().weight
        with _OutputLayer(self._parts, weight, self.head):
            logits = self._halves.logits(picked)
        return logits[:, 0].contiguous()


class _OutputLayer(Substitutes):
    def __init__(self, parts: Parts, weight: Tensor, head: Matrix) -> None:
        super().__init__(parts, embedded=torch.empty(0))
        self._weight, self._head = weight, head

    def multiply(self, x: Tensor, weight: Tensor, transposed: bool) -> Tensor | None:
        if weight is not self._weight:
            return super().multiply(x, weight, transposed)
        logits = self.shard.logits(self.ops, self._head, len(weight), x, range(len(x)))
        return logits if self.shard.rank == 0 else x.new_zeros(len(x), len(weight))


def _announce(architecture: str, same_bits: bool) -> None:
    logger.warning(
        "%s runs on the model code of transformers %s, with Surefoot's attention, cache and "
        "matrices. Its passes cannot be recorded, so it is slower than a built-in family. %s",
        architecture,
        transformers.__version__,
        "A request's bits do not depend on its batch, as checked at this start."
        if same_bits
        else "A request's bits may depend on its batch, the cache and speculation.",
    )


@contextmanager
def _refusing(path: str, architecture: str) -> Iterator[None]:
    try:
        yield
    except (CheckpointError, ConfigError, MemoryError):
        raise
    except Exception as error:  # Code that was not written for this may fail in any way.
        cause = str(error)
        if not isinstance(error, Unservable):
            cause = f"its code raised {type(error).__name__}: {printable(error).rstrip('.')}"
        raise CheckpointError(
            f"{path}: {architecture} cannot be served through transformers: {cause}."
        ) from error


def _inputs(
    batch: Batch, last_tokens: Tensor | None, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Each row's token and position, as columns."""
    rows: list[tuple[int, int]] = []
    for span in batch:
        end = span.start + len(span.tokens)
        rows += zip(span.tokens, range(span.start, end), strict=True)
        rows += [(branch.token, end + len(branch.slots) - 1) for branch in span.branches]
    tokens, positions = _upload(rows, device).split(1, dim=1)
    if last_tokens is not None:
        tokens = tokens.where(tokens >= 0, last_tokens[(~tokens).clamp(min=0)])
    return tokens.contiguous(), positions.contiguous()


def _upload(numbers: Sequence[Any], device: torch.device) -> Tensor:
    # A copy from pageable memory may wait for the GPU.
    return torch.tensor(numbers, pin_memory=device.type == "cuda").to(device, non_blocking=True)
