"""Places a request's images among its prompt's tokens."""

import logging
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from msgspec.structs import replace

from surefoot.core.errors import CheckpointError, InvalidRequest
from surefoot.core.images import MAX_IMAGES, Image
from surefoot.core.messages import EngineInfo
from surefoot.frontend.text.image_marks import MARK, ImageList, Placeholder
from surefoot.frontend.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)


class Picture(NamedTuple):
    """One image of a request, as its family has cut it."""

    text: str  # With one image token for each tile.
    tiles: list[Image]  # Not yet placed.
    decoded_pixels: int

    @property
    def size(self) -> int:
        return sum(len(tile.pixels) for tile in self.tiles)

    @property
    def tokens(self) -> int:
        return sum(tile.tokens for tile in self.tiles)


# For each image token of a prompt: its tile, or None if the user has only spelled the token.
Slots = list[Image | None]


class ImagePrompts:
    """`insert` gives each tile one token, so that the prompt stays short while it is tokenized.
    `place` then gives it the rest. Any thread may use it.
    """

    def __init__(self, info: EngineInfo, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._limit = info.config.limit_mm_per_prompt.get("image", MAX_IMAGES)
        self._placeholder, self._no_images = None, info.no_images
        if info.images is None:
            return
        from surefoot.frontend.images.pictures import ImageProcessor  # It imports torch.

        try:
            self._processor = ImageProcessor(info.config, info.images, tokenizer)
        except CheckpointError as error:
            logger.warning("Serving only text: %s.", error)
            self._no_images = "its image processor could not be loaded, as the log says"
            return
        family = self._processor.family
        self._token, self._token_id = family.token, tokenizer.added_tokens[family.token]
        self._placeholder = Placeholder(family.placeholder, *family.around)

    def new_list(self) -> ImageList:
        return ImageList(self._placeholder, self._no_images)

    def insert(
        self,
        prompt: str | list[int],
        sources: Sequence[Any],
        salt: str | None,
        count: Callable[[Picture], None],
    ) -> tuple[str | list[int], Slots]:
        """Puts the family's tokens in each image's place. `count` may refuse a picture."""
        if (placeholder := self._placeholder) is None:
            message = (
                f"The prompt has an image, but this server takes only text: {self._no_images}."
            )
            raise InvalidRequest(message)
        if len(sources) > self._limit:
            raise InvalidRequest(
                f"The prompt has {len(sources)} images; the limit is {self._limit} "
                "(--limit-mm-per-prompt)."
            )
        pictures = []
        for number, source in enumerate(sources, 1):
            try:
                pictures.append(self._processor.picture(source, salt))
            except InvalidRequest as error:
                raise InvalidRequest(f"Image {number} cannot be used. {error}") from None
            count(pictures[-1])
        if isinstance(prompt, str):
            return self._in_text(prompt, pictures, placeholder)
        return self._in_ids(prompt, pictures, placeholder)

    def place(
        self, ids: list[int], slots: Slots, keep: int | None = None
    ) -> tuple[list[int], list[Image]]:
        """`ids` may be only the end of what `insert` gave.

        At most the last `keep` tokens stay. A tile that this would cut is left out whole.
        """
        if not slots:
            return ids[-keep:] if keep else ids, []
        tokens: list[int] = []  # From the end, as are the images' starts at first.
        images, remaining = [], reversed(slots)
        for id in reversed(ids):
            tile = next(remaining, None) if id == self._token_id else None
            run = [id] * (tile.tokens if tile else 1)
            if keep and len(tokens) + len(run) > keep:
                break
            tokens += run
            images += [(tile, len(tokens))] if tile else []
        return tokens[::-1], [
            replace(tile, start=len(tokens) - back) for tile, back in images[::-1]
        ]

    def _in_text(
        self, text: str, pictures: list[Picture], placeholder: Placeholder
    ) -> tuple[str, Slots]:
        """A rendered chat has marks in the images' places, and other text has the placeholder."""
        parts = MARK.split(text)
        pieces = parts[::2] if parts[1:] else text.split(placeholder.token)
        _require_places(len(pieces) - 1, len(pictures), placeholder)
        in_order = [pictures[int(number)] for number in parts[1::2]] or pictures
        texts = [pieces[0]]
        slots: Slots = [None] * pieces[0].count(self._token)
        for picture, piece in zip(in_order, pieces[1:], strict=True):
            texts += picture.text, piece
            slots += [*picture.tiles, *[None] * piece.count(self._token)]
        return "".join(texts), slots

    def _in_ids(
        self, given: list[int], pictures: list[Picture], placeholder: Placeholder
    ) -> tuple[list[int], Slots]:
        """They have a placeholder for each image, or else all of its tokens, as /tokenize gives."""
        tiles = [tile for picture in pictures for tile in picture.tiles]
        ids: list[int] = []
        if given.count(self._token_id) >= sum(tile.tokens for tile in tiles):
            for tile in tiles:
                start = given.index(self._token_id)
                if given[start : start + tile.tokens] != [self._token_id] * tile.tokens:
                    raise InvalidRequest("The prompt's image tokens are those of other images.")
                ids, given = ids + given[: start + 1], given[start + tile.tokens :]
            return ids + given, [*tiles, *[None] * given.count(self._token_id)]

        place, remaining = self._tokenizer.added_tokens[placeholder.token], iter(pictures)
        _require_places(given.count(place), len(pictures), placeholder)
        slots: Slots = []
        for id in given:
            picture = next(remaining) if id == place else None
            ids += self._tokenizer.encode(picture.text, False) if picture else [id]
            slots += picture.tiles if picture else [None] * (id == self._token_id)
        return ids, slots


def _require_places(places: int, images: int, placeholder: Placeholder) -> None:
    if places != images:
        raise InvalidRequest(
            f"The prompt has {images} images, but {places} places for them. Each needs its own "
            f"{placeholder.text}."
        )
