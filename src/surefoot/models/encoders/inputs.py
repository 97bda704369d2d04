"""Brings images into a language model's passes."""

from collections import OrderedDict
from collections.abc import Sequence

import torch
from msgspec.structs import replace
from torch import Tensor

from surefoot.backends.ops import Pass
from surefoot.core.batch import Batch, Span
from surefoot.core.images import Image
from surefoot.models.encoders.encoder import Encoder
from surefoot.models.layers.rope import RopeTable

CACHE_BYTES = 2**28  # Of encoded images, besides those of the pass in hand.


class ImageInputs:
    """A pass with images runs op by op, so a recorded pass pays nothing for them. Its rows of text
    get the same bits either way.

    Every rank has its own, and they encode the same images at the same time. Later stages of a
    pipeline encode nothing, and only give the rows their tokens and their places in the rope table.
    """

    def __init__(
        self, encoder: Encoder, width: int, mropes: Sequence[RopeTable], encodes: bool = True
    ) -> None:
        """`width` is the model's hidden size. Each of `mropes` has a spare entry for each row."""
        self.encoder = encoder if encodes else None
        self.info, self._token = encoder.info, encoder.token
        self._width = width
        self._mropes = mropes
        self._encoded: OrderedDict[str, Tensor] = OrderedDict()  # Least recently used first.
        self._parts: list[tuple[int, Tensor]] = []  # Of the pass in hand, each after its first row.

    def around(self, recorded: Pass, eager: Pass) -> Pass:
        """Both run the same code, which calls `enter`."""

        def run(batch: Batch, last_tokens: Tensor | None = None) -> Tensor:
            if not any([span.images for span in batch]):
                return recorded(batch, last_tokens)
            try:
                return eager(self._prepare(batch), last_tokens)
            finally:
                self._parts = []

        return run

    def enter(self, x: Tensor, layer: int) -> Tensor:
        """Put the images' share into a layer's input, in place.

        They replace the first layer's. With DeepStack, they are added to the next few.
        """
        for row, part in self._parts:
            own = part[:, layer * self._width : (layer + 1) * self._width]
            if not layer:
                x[row : row + len(own)] = own
            elif own.numel():
                x[row : row + len(own)] += own
        return x

    def most_bytes(self) -> int:
        """About what images can take at once: the cache, one image's results, and its encoding."""
        if not self.encoder:
            return 0
        results = 4 * self.info.max_tokens * self._width * self.encoder.outputs
        return CACHE_BYTES + 2 * results + self.encoder.most_bytes()

    def _prepare(self, batch: Batch) -> Batch:
        if self.encoder:
            self._encode(self.encoder, {image.key: image for s in batch for image in s.images})
        spans, row = [], 0
        for span in batch:
            spans.append(self._prepare_span(span, row) if span.images else span)
            row += span.rows
        return spans

    def _encode(self, encoder: Encoder, images: dict[str, Image]) -> None:
        encoded = self._encoded
        for key in filter(encoded.__contains__, images):
            encoded.move_to_end(key)
        idle = [key for key in encoded if key not in images]
        excess = sum(encoded[key].nbytes for key in idle) - CACHE_BYTES
        for key in idle:
            if excess > 0:
                excess -= encoded.pop(key).nbytes
        for key, image in images.items():
            if key not in encoded:
                encoded[key] = encoder.encode(image)

    def _prepare_span(self, span: Span, row: int) -> Span:
        tokens = list(span.tokens)
        for image in span.images:
            first, end = max(image.start, span.start), min(image.end, span.start + len(tokens))
            if self.encoder:
                part = self._encoded[image.key][first - image.start : end - image.start]
                self._parts.append((row + first - span.start, part))
            if self._token is not None:
                tokens[first - span.start : end - span.start] = [self._token] * (end - first)
        shift = span.rope_shift
        for table in self._mropes:
            shift = span.start - table.mix(row, _rope_positions(span))
        return replace(span, tokens=tokens, rope_shift=shift)


def _rope_positions(span: Span) -> Tensor:
    """M-RoPE's time, height and width, `[3, positions]`, for each position of the span's rows.

    An image's tokens share a time, and count their rows and columns from it. Text has all equal.
    """
    depth = max((len(branch.slots) for branch in span.branches), default=0)
    positions = torch.arange(span.start, span.start + len(span.tokens) + depth)
    result, shift = (positions - span.rope_shift).repeat(3, 1), span.rope_shift
    for image in span.images:
        inside = (image.start <= positions) & (positions < image.end)
        index = positions[inside] - image.start
        grid = torch.stack([index * 0, index // image.columns, index % image.columns])
        result[:, inside] = image.start - shift + grid
        result[:, positions >= image.end] -= image.rope_shift
        shift += image.rope_shift
    return result
