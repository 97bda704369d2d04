"""Turns what a request gives as an image into the tiles that the encoder takes."""

import hashlib
import threading
from collections import OrderedDict
from typing import Any

import numpy as np
import PIL.Image

from surefoot.checkpoints import open_target
from surefoot.core.config import EngineConfig
from surefoot.core.errors import CheckpointError, ConfigError, InvalidRequest
from surefoot.core.images import Image, ImageInfo
from surefoot.frontend.images.decoding import decode
from surefoot.frontend.images.families import FAMILIES
from surefoot.frontend.images.prompts import Picture
from surefoot.frontend.images.sources import Sources, within_limit
from surefoot.frontend.requests.cancellation import check_cancelled
from surefoot.frontend.text.tokenizer import Tokenizer

_AT_ONCE = 4  # A photo takes up to 1 GB while it is decoded and resized.


class ImageProcessor:
    """Any thread may use it. Pillow releases the GIL while it decodes and resizes."""

    def __init__(self, config: EngineConfig, info: ImageInfo, tokenizer: Tokenizer) -> None:
        checkpoint, self._info = open_target(config), info
        self._sources = Sources(config)
        self._cache = _Cache(int(config.mm_processor_cache_gb * 2**30))
        self._turns = threading.Semaphore(_AT_ONCE)
        spellings = {id: token for token, id in tokenizer.added_tokens.items()}
        try:
            family = FAMILIES[checkpoint.config["model_type"]](info.settings)
            family.read_tokens(checkpoint.config, spellings.__getitem__)
            self.family = family
            self._cut(PIL.Image.new("RGB", (64, 48)), b"")
        except KeyError as error:
            raise CheckpointError(f"config.json or the tokenizer lacks the token {error}") from None
        except Exception as error:  # transformers raises anything for settings that it dislikes.
            kind = ConfigError if config.mm_processor_kwargs else CheckpointError
            raise kind(f"The image processor's settings are unusable: {error}") from None
        known = family.processor.valid_kwargs.__annotations__.keys() | {"min_pixels", "max_pixels"}
        if unknown := config.mm_processor_kwargs.keys() - known:
            raise ConfigError(f"{family.processor_name} has no setting {min(unknown)!r}.")

    def picture(self, source: Any, cache_salt: str | None) -> Picture:
        check_cancelled()
        salt = ascii(cache_salt).encode()
        if isinstance(source, str):
            source = self._sources.read(source)
        if not isinstance(source, bytes):
            return self._cut(_in_memory(source), salt)
        key = _hash(salt, within_limit(source))
        if (picture := self._cache.get(key)) is None:
            self._cache.add(key, picture := self._cut(source, salt))
        return picture

    def _cut(self, source: bytes | PIL.Image.Image, salt: bytes) -> Picture:
        with self._turns:
            check_cancelled()
            decoded = decode(source)
            try:
                text, tiles = self.family.cut(decoded)
            except ValueError as error:
                raise InvalidRequest(f"The model cannot take it: {error}.") from None
            return Picture(
                text, [self._tile(tile, salt) for tile in tiles], decoded.width * decoded.height
            )

    def _tile(self, pixels: Any, salt: bytes) -> Image:
        info, (height, width, _) = self._info, pixels.shape
        rows, columns = height // info.token_side, width // info.token_side
        if info.side:
            fits = height == width == info.side
        else:
            fits = (height, width) == (rows * info.token_side, columns * info.token_side)
        if not (fits and 0 < rows * columns <= info.max_tokens):
            raise InvalidRequest(f"The encoder cannot take {width} by {height} pixels.")
        data = np.ascontiguousarray(pixels, np.uint8).tobytes()
        return Image(
            key=_hash(b"%d %d %b" % (height, width, salt), data),
            start=0,
            rows=rows,
            columns=columns,
            bidirectional=info.bidirectional,
            rope_shift=rows * columns - max(rows, columns) if info.mrope else 0,
            height=height,
            width=width,
            pixels=data,
            scale=self.family.scale,
            offset=self.family.offset,
        )


class _Cache:
    """Pictures by the hash of their file, so that a chat's earlier ones are not decoded again."""

    def __init__(self, most_bytes: int) -> None:
        self._room = most_bytes
        self._pictures: OrderedDict[str, Picture] = OrderedDict()  # Least recently used first.
        self._lock = threading.Lock()

    def get(self, key: str) -> Picture | None:
        with self._lock:
            if key in self._pictures:
                self._pictures.move_to_end(key)
            return self._pictures.get(key)

    def add(self, key: str, picture: Picture) -> None:
        with self._lock:
            if key not in self._pictures:
                self._pictures[key] = picture
                self._room -= picture.size
            while self._room < 0:
                self._room += self._pictures.popitem(last=False)[1].size


def _hash(label: bytes, data: bytes) -> str:
    digest = hashlib.sha256(hashlib.sha256(label).digest())
    digest.update(data)
    return digest.hexdigest()


def _in_memory(source: Any) -> PIL.Image.Image:
    if isinstance(source, PIL.Image.Image):
        return source
    is_array = isinstance(source, np.ndarray) and source.dtype == np.uint8 and source.ndim > 1
    if is_array and source.shape[2:] in ((), (3,), (4,)):
        return PIL.Image.fromarray(source)
    raise InvalidRequest(
        "It must be a Pillow image, a file's bytes, a URL, or a uint8 array with channels last, "
        f"not this {type(source).__name__}."
    )
