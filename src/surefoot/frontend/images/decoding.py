"""Turns an image file into upright RGB pixels, as a viewer would show them."""

import contextlib
import io
import warnings

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from surefoot.core.errors import InvalidRequest

FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP")  # Pillow has many more, some less well hardened.
MAX_PIXELS = 2**26
MAX_SIDE = 2**15  # Resizing takes memory by the length of a side too.

_TURNS = {  # By EXIF's orientation.
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

# Ours is the lower limit, and gives a clearer message.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning, module="PIL")


def decode(source: bytes | Image.Image) -> Image.Image:
    """Of an animation, the first frame. The size is checked before any pixel is decoded."""
    try:
        image = (
            Image.open(io.BytesIO(source), formats=FORMATS) if isinstance(source, bytes) else source
        )
        if 0 < image.width * image.height <= MAX_PIXELS and max(image.size) <= MAX_SIDE:
            image.load()
            return _as_rgb(_upright(image))
        size = f"{image.width} by {image.height}"
    except Image.DecompressionBombError:
        size = "too many"
    except UnidentifiedImageError:
        raise InvalidRequest("It is not a JPEG, PNG, WebP, GIF or BMP file.") from None
    except Exception as error:  # Damage surfaces as almost any type.
        raise InvalidRequest(f"Its file is damaged: {str(error)[:200]}.") from None
    raise InvalidRequest(
        f"It has {size} pixels; the limits are {MAX_PIXELS} in all and {MAX_SIDE} a side."
    )


def _upright(image: Image.Image) -> Image.Image:
    """Pillow's `exif_transpose` also rewrites the other tags, and fails if one of those is odd."""
    turn = None
    with contextlib.suppress(Exception):  # Damaged EXIF data leaves the pixels usable.
        turn = _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return image if turn is None else image.transpose(turn)


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I;16"):  # Pillow would clip these values, not scale them.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:  # Or else black text on a clear ground would vanish.
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
