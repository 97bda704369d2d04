"""Images in a conversation's text.

While messages are translated and fitted to a template, an image is a mark within their text, which
holds its number. No user can spell a mark, so text that spells an image token stays just text.
"""

import re
import secrets
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from surefoot.core.errors import InvalidRequest
from surefoot.core.images import NO_ENCODER
from surefoot.frontend.text.probing import Message

_SECRET = str(10**19 + secrets.randbelow(9 * 10**19))  # Digits pass through a template's filters.
MARK = re.compile(rf"{_SECRET}(\d{{7}})")
# Parts are joined by line breaks, but a template writes none around an image.
_JOINED_MARK = re.compile(rf"\n?({_SECRET}\d{{7}})\n?")


class Placeholder(NamedTuple):
    """What a family's chat templates write for an image."""

    token: str
    before: str = ""
    after: str = ""

    @property
    def text(self) -> str:
        return self.before + self.token + self.after

    def insert(self, message: Message, shows: Callable[[str, str], bool]) -> Message:
        """Puts an image before each mark: as a part if the template shows those, else as text."""
        pieces = _JOINED_MARK.split(message["content"])
        if len(pieces) == 1:
            return message
        if not shows(message["role"], self.token):
            pieces[1::2] = [self.text + mark for mark in pieces[1::2]]
            return message | {"content": "".join(pieces)}
        parts: list[dict[str, str]] = []
        for index, piece in enumerate(pieces):
            parts += [{"type": "image"}] * (index % 2)
            parts += [{"type": "text", "text": piece}] * bool(piece)
        return message | {"content": parts}

    def replace(self, rendered: str) -> str:
        """Moves each mark into the place of the token that `insert` has brought before it."""
        *pieces, rest = MARK.split(rendered)
        marked = []
        for piece, number in zip(pieces[::2], pieces[1::2], strict=True):
            before, _, after = (
                piece.rpartition(self.token) if self.token in piece else (piece, "", "")
            )
            marked.append(f"{before}{_SECRET}{number}{after}")
        return "".join(marked) + rest


@dataclass
class ImageList:
    """Gathers a conversation's images: URLs, or whatever else `ImageProcessor` takes."""

    placeholder: Placeholder | None = None  # None if the model takes no images,
    no_images: str = NO_ENCODER  # and then why.
    sources: list[Any] = field(default_factory=list)

    def mark(self, source: Any, place: str) -> str:
        """Adds an image, and returns what stands for it in the text."""
        if self.placeholder is None:
            message = f"`{place}` is an image, but this server takes only text: {self.no_images}."
            raise InvalidRequest(message, f"{place}.type")
        self.sources.append(source)
        return f"{_SECRET}{len(self.sources) - 1:07}"
