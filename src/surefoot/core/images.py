"""The images of a prompt, as the engine sees them: resized, and placed among its tokens."""

from typing import Any

from msgspec import Struct

PerChannel = tuple[float, float, float]
MAX_IMAGES = 999  # In one prompt, by default, as in vLLM.
NO_ENCODER = "the model has no image encoder"  # The usual reason for refusing an image.


class Image(Struct, frozen=True, kw_only=True):
    """What an encoder takes in one piece: a whole picture, or one tile of it.

    Its embeddings replace those of a run of placeholder tokens, one row of its grid after another.
    """

    key: str  # In hex: a SHA-256 of its pixels, its size and the request's cache salt.
    start: int  # The position of its first token.
    rows: int  # Of its grid of tokens.
    columns: int
    bidirectional: bool = False  # Its tokens see each other, so no chunk may end among them.
    rope_shift: int = 0  # M-RoPE counts this many fewer positions for it than it has tokens.

    height: int = 0
    width: int = 0
    # RGB bytes. The first sequence of a request brings them, and later ones leave them out.
    pixels: bytes = b""
    scale: PerChannel = (1.0, 1.0, 1.0)  # The encoder reads `byte * scale + offset`.
    offset: PerChannel = (0.0, 0.0, 0.0)

    @property
    def tokens(self) -> int:
        return self.rows * self.columns

    @property
    def end(self) -> int:
        return self.start + self.tokens


class ImageInfo(Struct, frozen=True, kw_only=True):
    """What a model's encoder takes."""

    token_side: int  # A token stands for a square of this many pixels a side.
    side: int | None = None  # In pixels, if it takes only squares of one size.
    max_tokens: int  # Of one `Image`.
    bidirectional: bool = False
    mrope: bool = False
    settings: dict[str, Any] = {}  # The keywords of its image processor in transformers.

    @property
    def max_overrun(self) -> int:
        """How many rows a step may have beyond its budget, to reach the end of an image."""
        return self.max_tokens if self.bidirectional else 0
