"""Lists of tools, items or blocks whose types the vendors keep adding to.

They are read one entry at a time, so that a type which is not served need not fail the request.
"""

import re
from collections.abc import Iterator, Sequence

from surefoot.core.errors import InvalidRequest
from surefoot.frontend.text.image_marks import ImageList
from surefoot.server.http.bodies import report_once
from surefoot.server.http.encoding import Json

_MEDIA = re.compile("image|audio|video|file|document|upload|screenshot")


def entries(values: Sequence[Json], path: str, default: str) -> Iterator[tuple[str, Json, str]]:
    """Each entry's type, its other fields that are not null, and its place in the request."""
    for index, value in enumerate(values):
        fields = {name: field for name, field in value.items() if field is not None}
        kind, place = fields.pop("type", default), f"{path}[{index}]"
        if not isinstance(kind, str):
            raise InvalidRequest(f"`{place}.type` is invalid: Expected `str`.", f"{place}.type")
        yield kind, fields, place


def pass_over(what: str, kind: str) -> None:
    report_once(f"{what} of type {kind[:60]!a}")


def image_content(url: str | None, path: str, in_result: bool, images: ImageList) -> str | None:
    """What stands in the prompt for an image. One that is given by a file's id has no URL."""
    if url is None or (in_result and not images.placeholder):
        return other_content("image", path, in_result, images)
    return images.mark(url, path)


def other_content(kind: str, path: str, in_result: bool, images: ImageList) -> str | None:
    """What stands in the prompt for content that the model cannot be given.

    Media in a user's message is refused, since the answer would depend on it. In a tool's result,
    a refusal would end an agent's session for good, so the model is told instead.
    """
    is_media = _MEDIA.search(kind)
    reads = "text, and images by their data or URL" if images.placeholder else "text"
    if is_media and not in_result:
        message = f"`{path}.type` is {kind[:60]!r}, but this server takes only {reads}."
        raise InvalidRequest(message, f"{path}.type")
    pass_over("content", kind)
    return f"[The {is_media[0]} is left out: this model reads only {reads}.]" if is_media else None
