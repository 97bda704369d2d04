"""Loads weights into a backend one at a time: read this rank's part, quantize, fuse and pack."""

import logging
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import accumulate, groupby, pairwise
from typing import Any

import torch
from torch import Tensor

from surefoot.backends.dequantize import dense
from surefoot.backends.ops import Activation, Backend, Matrix
from surefoot.backends.ranks import Group
from surefoot.backends.side_by_side import SideBySide
from surefoot.backends.weights import Quantized, Weight
from surefoot.checkpoints.fusing import fuse
from surefoot.checkpoints.region import Region, compact
from surefoot.checkpoints.weights import RandomWeights, Weights
from surefoot.core.config import Quantization
from surefoot.core.errors import CheckpointError
from surefoot.models.layers.projections import JoinedProjection, Projection, SummedProjection
from surefoot.models.shard import Cut, Shard, leaves_of
from surefoot.models.sites import Sites
from surefoot.models.stage import ALL_LAYERS, NO_LAYERS

logger = logging.getLogger(__name__)

# `Backend.quantize` gives float16 scales, which below this have fewer than 5 bits.
_SMALLEST_SCALE = 2.0**-20


class Loader:
    def __init__(
        self,
        weights: Weights,
        backend: Backend,
        quantization: Quantization | None,
        group: Group | None = None,
        sites: Sites | None = None,
    ) -> None:
        """`sites` is told of each matrix that an adapter may add to."""
        self.sites = sites
        self.shard = Shard(group)
        self.backend = backend
        self.bytes_loaded = 0
        self.stage = ALL_LAYERS
        self.wants_embedding = True
        self.wants_head = True  # A pooling model needs no output layer, and may have none.
        # Those that were kept as floats, each with its number of weights. No routers.
        self.float_matrices: list[tuple[Matrix, int]] = []
        self._weights = weights
        self._quantization = quantization
        self._others: list[Loader] = []
        self._announced: set[str] = set()

    def for_encoder(self, heads: int) -> "Loader":
        """An image encoder is not quantized at load, and takes no adapters. Ranks share it, if it
        has an attention head for each. Its bytes are counted here too.
        """
        group = self.shard.group if self.shard.size <= heads else None
        self._others.append(other := Loader(self._weights, self.backend, None, group))
        return other

    def for_layer(self, layer: int, *names: str) -> "Loader":
        """The loader for the layer that has these names. Another stage's is not read."""
        if self.stage.holds(layer):
            return self
        self.ignore(*names)
        return AbsentLoader(self.backend, self.shard.group)

    def total_bytes(self) -> int:
        return self.bytes_loaded + sum(other.total_bytes() for other in self._others)

    def names(self) -> list[str]:
        return self._weights.names()

    def has(self, name: str) -> bool:
        return self._weights.has(name)

    def ignore(self, *names: str) -> None:
        self._weights.ignore(*names)
        if self.sites:
            self.sites.skip(*names)

    def check_all_used(self) -> None:
        self._weights.check_all_used()

    def prefix(self, name: str, *candidates: str) -> str:
        """Exporters nest modules differently. Find the prefix of `name`, or else take the first."""
        return next((prefix for prefix in candidates if self.has(prefix + name)), candidates[0])

    def vector(self, name: str, *shape: int) -> Tensor:
        """A small tensor, which stays in float32."""
        self.bytes_loaded += 4 * math.prod(shape)
        return self._weights.tensor(name, *shape).to(self.backend.device, torch.float32, copy=True)

    def codebook(self, name: str, *shape: int) -> Tensor:
        """A table that torch indexes. It is stored under `name` or as that module's weight."""
        name += ".weight" if self.has(f"{name}.weight") else ""
        dtype = torch.float32 if self.backend.precision == "float32" else torch.bfloat16
        self.bytes_loaded += dtype.itemsize * math.prod(shape)
        return self._weights.tensor(name, *shape).to(self.backend.device, dtype, copy=True)

    def integers(self, name: str, size: int) -> Tensor:
        return self._weights.integers(name, size)

    def linear(
        self,
        parts: Mapping[str, int],
        inputs: int,
        *,
        bias: bool = False,
        activation: Activation | None = None,
        gated: bool = False,
        transposed: bool = False,
        rows: Tensor | None = None,
        columns: slice | None = None,
        leaves: Sequence[int] = (),
        quantize: bool = True,
        adaptable: bool = True,
        expert: bool = False,
    ) -> Matrix:
        """One matrix from the modules in `parts`, each given with its number of outputs.

        A rank may take only some `rows` of the result, or only some `columns`. Those, and the
        `leaves` of the sum, are for `projection`.
        `quantize` is False for small matrices that rounding would hurt, such as routers.
        `adaptable` is False for a matrix that multiplies other rows than those of the batch.
        Modules of different GGUF types stay apart, except in an `expert`, which is one matrix.
        """
        kind = self._quantization if quantize else None
        rows = _rows(rows, sum(parts.values()), gated)
        by_type = groupby(parts, self._weights.block_type)
        runs = [{name: parts[name] for name in names} for _, names in by_type]
        if len(runs) > 1 and not expert:
            load = partial(self.linear, bias=bias, quantize=quantize, adaptable=adaptable)
            own_rows = _split(rows, [sum(run.values()) for run in runs])
            thens = [activation, None] if gated else [activation] * len(runs)
            matrices = [
                load(run, inputs, activation=then, rows=own)
                for run, own, then in zip(runs, own_rows, thens, strict=True)
            ]
            return SideBySide(matrices, gated)
        columns = columns or slice(0, inputs)
        rounded = []
        for (name, size), own in zip(parts.items(), _split(rows, parts.values()), strict=True):
            # Quantized part by part, so that no float copy of the fused matrix is ever made.
            read = partial(self._weights.matrix, name, size, inputs, transposed)
            rounded.append(
                self._read(name, read, (size, inputs), Region(compact(own), columns), kind)
            )
        weight = fuse(rounded, columns.stop - columns.start)
        if isinstance(weight, Tensor) and any(isinstance(part, Quantized) for part in rounded):
            logger.warning(
                "%s run as one matrix but mix formats, so it is kept in %s.",
                ", ".join(parts),
                self.backend.precision,
            )
        del rounded
        biases = [self.vector(f"{name}.bias", size) for name, size in parts.items() if bias]
        added = torch.cat(biases)[rows] if bias else None
        leaves = () if _is_reordered(weight) else leaves
        matrix = self._pack(
            weight, sum(parts.values()), added, activation, gated, listed=quantize, leaves=leaves
        )
        if self.sites and adaptable:
            self.sites.add(matrix, parts, inputs, Region(compact(rows), columns))
        return matrix

    def projection(
        self,
        name: str,
        outputs: int,
        inputs: Cut,
        *,
        bias: bool = False,
        transposed: bool = False,
        expert: bool = False,
    ) -> Projection:
        """A matrix whose inputs lie on several ranks. An `expert`'s is for `JoinedExperts`."""
        load = partial(self.linear, {name: outputs}, inputs.width, transposed=transposed)
        group = None if expert else self.shard.group
        if group and self._can_share_sum(name, outputs, inputs, transposed):
            matrix = load(columns=inputs.own, leaves=self.shard.own_leaves(inputs))
            added = self.vector(f"{name}.bias", outputs) if bias else None
            return SummedProjection(matrix, added, group)
        cut, leaves = self.shard.cut(outputs), () if expert else leaves_of(inputs.width)
        return JoinedProjection(load(bias=bias, rows=cut.indices, leaves=leaves), inputs, cut)

    def stacked_linears(
        self,
        name: str,
        shape: tuple[int, int, int],
        *,
        bias: bool = False,
        activation: Activation | None = None,
        gated: bool = False,
        interleaved: bool = False,
        transposed: bool = False,
        rows: Tensor | None = None,
    ) -> list[Matrix]:
        """The matrices of one tensor `[count, outputs, inputs]`, which is read one at a time.

        Their biases are in `name_bias`. If `interleaved`, gate and up outputs are stored in turns.
        """
        count, outputs, inputs = shape
        rows = _rows(rows, outputs, gated)
        if interleaved:
            rows = rows % (outputs // 2) * 2 + rows // (outputs // 2)
        biases = self.vector(f"{name}_bias", count, outputs)[:, rows] if bias else None
        region, matrices = Region(compact(rows), slice(0, inputs)), []
        for index in range(count):
            read = partial(self._weights.stacked, name, shape, index, transposed)
            weight = self._read(name, read, (outputs, inputs), region, self._quantization)
            added = None if biases is None else biases[index]
            matrices.append(self._pack(weight, outputs, added, activation, gated))
        if self.sites:
            parts = (
                ["gate_proj", "up_proj"] if gated else ["up_proj" if activation else "down_proj"]
            )
            self.sites.add_experts(matrices, name, parts, shape, region)
        return matrices

    def per_head(
        self, name: str, outputs: int, inputs: int, rows: Tensor, transpose: bool = False
    ) -> list[Matrix]:
        """For `linear_per_head`: a matrix from each head's `rows`, which are `[heads, size]`.

        They are floats whatever the format, since groups of inputs would not survive a transpose.
        """
        read = partial(self._weights.matrix, name, outputs, inputs, False)
        region = Region(compact(rows.flatten()), slice(0, inputs))
        weight = self._read(name, read, (outputs, inputs), region, None)
        heads = dense(weight, inputs).view(*rows.shape, inputs)
        heads = heads.mT if transpose else heads
        matrices = [self._pack(head.contiguous(), len(head), listed=False) for head in heads]
        if self.sites:
            for matrix, own in zip(matrices, rows, strict=True):
                region = Region(compact(own), slice(0, inputs))
                self.sites.add(matrix, {name: outputs}, inputs, region, transpose)
        return matrices

    def embedding_and_head(
        self, embedding: str, head: str, shape: tuple[int, int], tied: bool
    ) -> tuple[Matrix, Matrix]:
        """Load these first: they are the largest, so their temporary copies set the peak memory."""
        if tied and self.has(head) and not self.has(embedding):
            embedding = head
        if not self.wants_embedding:
            self._weights.ignore(embedding)
        if not self.wants_head:
            table = self.table(embedding, shape) if self.wants_embedding else None
            # If the last stage has no output layer either, it refuses an adapter for that.
            (self._weights if self.stage.is_last else self).ignore(head)
            return table, table
        if tied and embedding != head and self.has(head):
            tied = self._equal(embedding, head, shape)
            if not tied:
                logger.warning(
                    "config.json ties %s to %s, but the stored weights differ. Both are used.",
                    head,
                    embedding,
                )
        table = None
        if tied or self.wants_embedding:
            table = self.table(embedding, shape, multiplied=tied)
        output = table if tied else self.table(head, shape, looked_up=False, multiplied=True)
        if self.sites:
            region = Region(self.shard.cut(shape[0]).own, slice(0, shape[1]))
            self.sites.add(output, {head: shape[0]}, shape[1], region)
        return table, output

    def table(
        self,
        module: str,
        shape: tuple[int, int],
        columns: slice | None = None,
        looked_up: bool = True,
        multiplied: bool = False,
    ) -> Matrix:
        """This rank's tokens of an embedding or the LM head. Even in int4 mode, these are int8."""
        kind: Quantization | None = "int8" if self._quantization else None
        weight = self._tokens(module, shape, kind, columns)
        if looked_up and _is_reordered(weight):
            raise CheckpointError(
                f"config.json quantizes the embedding {module} in act-order, or in groups that "
                "are not multiples of 32. Use a checkpoint that leaves it in floats."
            )
        return self._pack(weight, shape[0], listed=multiplied)

    def _can_share_sum(self, name: str, outputs: int, inputs: Cut, transposed: bool) -> bool:
        """Whether an all-reduce would give the bits of one rank. All ranks decide alike."""
        first_row = Region(slice(0, 1), slice(0, inputs.width))
        if not self.shard.own_leaves(inputs):
            reason = "their inputs do not divide as the parts of their sums do"
        elif self.sites:
            reason = "an adapter's sums span all their inputs"
        elif _is_reordered(
            self._weights.matrix(name, outputs, inputs.width, transposed, first_row)
        ):
            reason = "their quantization groups mix the inputs of several ranks"
        else:
            return True
        if self.shard.rank == 0 and reason not in self._announced:
            self._announced.add(reason)
            logger.info(
                "%d ranks divide matrices such as %s by outputs, since %s. That keeps the bits "
                "of one rank, and costs one more exchange for each.",
                *(self.shard.size, name, reason),
            )
        return False

    def _equal(self, first: str, second: str, shape: tuple[int, int]) -> bool:
        a, b = self._tokens(first, shape, None), self._tokens(second, shape, None)
        return isinstance(a, Tensor) and isinstance(b, Tensor) and torch.equal(a, b)

    def _tokens(
        self,
        module: str,
        shape: tuple[int, int],
        kind: Quantization | None,
        columns: slice | None = None,
    ) -> Weight:
        read = partial(self._weights.matrix, module, *shape, False)
        region = Region(self.shard.cut(shape[0]).own, columns or slice(0, shape[1]))
        return self._read(module, read, shape, region, kind)

    def _read(
        self,
        name: str,
        read: Callable[[Region], Weight],
        shape: tuple[int, int],
        region: Region,
        kind: Quantization | None,
    ) -> Weight:
        """Read a region of a matrix, and quantize it to `kind` if it is stored as floats."""
        weight = read(region)
        if isinstance(weight, Quantized):
            return weight
        # Also if it is to be quantized, since a GPU widens integers to the precision again.
        narrowed = self.backend.precision == "float16" and weight.dtype != torch.float16
        if narrowed and (largest := _largest(weight)) > torch.finfo(torch.float16).max:
            raise CheckpointError(
                f"{name} has weights of up to {largest:g}, which float16 cannot hold. "
                "Use --dtype bfloat16."
            )
        if not kind:
            return weight
        quantized = self.backend.quantize(weight, kind)
        scale = _largest(quantized.scales)
        if scale < _SMALLEST_SCALE:  # The whole matrix decides, so that all ranks do alike.
            whole = read(Region.whole(*shape))
            assert isinstance(whole, Tensor)
            scale = _largest(self.backend.quantize(whole, kind).scales) if whole.any() else 1.0
        if _SMALLEST_SCALE <= scale < math.inf:
            return quantized
        problem = (
            f"its weights, of up to {_largest(weight):g}, are beyond the range of {kind} scales"
        )
        if self.shard.group and not math.isfinite(scale):  # The other ranks do not see them.
            raise CheckpointError(
                f"{name} cannot be quantized on several ranks: {problem}. Leave out "
                "--quantization, or use one rank."
            )
        logger.warning("%s stays in %s: %s.", name, self.backend.precision, problem)
        return weight

    def _pack(
        self,
        weight: Weight,
        whole_outputs: int,
        bias: Tensor | None = None,
        activation: Activation | None = None,
        gated: bool = False,
        listed: bool = True,
        leaves: Sequence[int] = (),
    ) -> Matrix:
        if isinstance(weight, Quantized):
            self.bytes_loaded += weight.packed_bytes
        else:
            self.bytes_loaded += weight.numel() * getattr(torch, self.backend.precision).itemsize
        matrix = self.backend.matrix(
            weight,
            bias,
            activation=activation,
            gated=gated,
            leaves=leaves,
            whole_outputs=whole_outputs,
        )
        if listed and isinstance(weight, Tensor):
            self.float_matrices.append((matrix, weight.numel()))
        return matrix


class AbsentLoader(Loader):
    """For layers that will never run here. They have no matrices, but still tell what they keep."""

    def __init__(self, backend: Backend, group: Group | None = None) -> None:
        super().__init__(RandomWeights(), backend, None, group)
        self.stage, self.wants_embedding, self.wants_head = NO_LAYERS, False, False
        self.layer_weights: list[int] = []  # How many each layer would multiply by.

    def for_layer(self, layer: int, *names: str) -> Loader:
        self.layer_weights.append(0)
        return self

    def linear(self, parts: Mapping[str, int], inputs: int, **how: Any) -> None:
        self._count(sum(parts.values()) * inputs)

    def stacked_linears(self, name: str, shape: tuple[int, int, int], **how: Any) -> list[Matrix]:
        self._count(math.prod(shape))
        return [None] * shape[0]

    def per_head(
        self, name: str, outputs: int, inputs: int, rows: Tensor, transpose: bool = False
    ) -> list[Matrix]:
        self._count(rows.numel() * inputs)
        return [None] * len(rows)

    def table(self, *arguments: Any, **how: Any) -> None:
        pass

    def _can_share_sum(self, name: str, outputs: int, inputs: Cut, transposed: bool) -> bool:
        return False

    def _count(self, weights: int) -> None:
        if self.layer_weights:
            self.layer_weights[-1] += weights


def _rows(picked: Tensor | None, outputs: int, gated: bool) -> Tensor:
    """The matrix rows for the `picked` outputs. A gated output needs a gate row and an up row."""
    if picked is None:
        return torch.arange(outputs)
    return torch.cat([picked, picked + outputs // 2]) if gated else picked


def _split(rows: Tensor, sizes: Iterable[int]) -> list[Tensor]:
    """Those of some stacked matrices' `rows` that lie in each of them."""
    bounds = pairwise(accumulate(sizes, initial=0))
    return [rows[(start <= rows) & (rows < end)] - start for start, end in bounds]


def _largest(values: Tensor) -> float:
    """The largest magnitude, or NaN if there is one. It makes no copy."""
    low, high = values.aminmax()
    return float(torch.maximum(-low, high))


def _is_reordered(weight: Weight) -> bool:
    """In act-order, or in groups that had to be filled up, columns are not the inputs in order."""
    return isinstance(weight, Quantized) and weight.order is not None
