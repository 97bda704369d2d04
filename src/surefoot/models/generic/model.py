"""A network of transformers, as a `Model`."""

import dataclasses
import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import Any, Self

import torch
import transformers
from msgspec.structs import replace
from torch import Tensor, nn

from surefoot.backends.ops import Backend, Matrix, Pass, Rows
from surefoot.checkpoints import Checkpoint
from surefoot.checkpoints.files import printable
from surefoot.core.batch import Batch
from surefoot.core.errors import CheckpointError, ConfigError
from surefoot.models.caches import Kept, LayerCaches, Paged
from surefoot.models.generic import network, weights
from surefoot.models.generic.check import Findings, examine
from surefoot.models.generic.network import Unservable
from surefoot.models.generic.substitutes import Parts, Substitutes
from surefoot.models.layers.rope import warn_of_long_frequencies
from surefoot.models.loader import Loader
from surefoot.models.model import FINAL, Config, Count, Length, Model, Size, parse_config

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

    def __init__(self, config: GenericConfig, load: Loader, max_model_len: int) -> None:
        found: Findings = config.findings
        self.ops, self.shard, self._halves = load.backend, load.shard, found.halves
        self.vocab_size, self.hidden_size = found.vocab_size, found.hidden_size
        self.layers = config.num_hidden_layers
        with _refusing(config.path, config.architecture):
            names = weights.StoredNames(found.network, load)
            self.embedding, self.head = weights.load_tables(found.network, names, load)
            self._parts = weights.load_parts(found, names, load)
        if self.shard.rank == 0:
            _announce(config.architecture, found.same_bits and self.ops.device.type == "cpu")
            modules = (module for _, module in network.text_modules(found.network))
            ropes = chain.from_iterable(map(network.short_contexts, modules))
            warn_of_long_frequencies(ropes, max_model_len)

    @classmethod
    def load_tables(cls, config: GenericConfig, load: Loader) -> tuple[Matrix, Matrix]:
        built = network.build(config.architecture, config.settings, config.context_length())
        return weights.load_tables(built, weights.StoredNames(built, load), load)

    @property
    def keeps(self) -> list[tuple[Kept, ...]]:
        return [
            (Paged(len(self.shard.own_heads(a.heads, a.kv_heads)[1]), a.head_dim, a.window),)
            for a in self._parts.attentions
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
        kv, layers = [cache for (cache,) in caches], self._tapped_layers() if taps else []
        rows: Rows = None

        def begin(own: Rows) -> Tensor:
            nonlocal rows
            rows = own  # The backend's form of the batch, which lasts until its next pass.
            return self.embed(own)

        embed = self.ops.compile(begin, max_rows, eager=True)

        @torch.inference_mode()
        def run(batch: Batch, last_tokens: Tensor | None = None) -> Tensor:
            embedded = embed(batch, last_tokens)
            tokens, positions = _inputs(batch, last_tokens, self.ops.device)
            with _tapping(layers) as tapped, Substitutes(self._parts, embedded, rows, kv):
                tapped[FINAL] = self._halves.states(tokens, positions)
            return torch.cat([tapped[tap].flatten(1) for tap in (FINAL, *taps)], 1)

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

    def _tapped_layers(self) -> Sequence[Any]:
        modules = network.text_decoder(self._halves.whole).modules()
        for layers in (each for each in modules if isinstance(each, nn.ModuleList)):
            if len(layers) == self.layers and self._parts.table.shape[1] == self.hidden_size:
                return list(layers)
        raise ConfigError("A draft head cannot read this model's layers. Use a draft model.")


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


@contextmanager
def _tapping(layers: Sequence[nn.Module]) -> Iterator[dict[int, Tensor]]:
    """Collects each layer's input, and the last one's output."""
    tapped: dict[int, Tensor] = {}

    def before(layer: nn.Module, args: Any) -> None:
        tapped[layers.index(layer)] = args[0].clone()

    def after(layer: nn.Module, args: Any, result: Any) -> None:
        tapped[len(layers)] = (result[0] if isinstance(result, tuple) else result).clone()

    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(before))
        if layers:
            hooks.enter_context(layers[-1].register_forward_hook(after))
        yield tapped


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
