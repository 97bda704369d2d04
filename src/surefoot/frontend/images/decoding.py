"""Turns an image file into upright RGB pixels, as a viewer would show them."""

import contextlib
import io
import warnings

import numpy as np
from PIL import Image, ImageOps

from surefoot.core.errors import InvalidRequest

FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP")  # Pillow has many more, some less well hardened.
MAX_PIXELS = 2**26
MAX_SIDE = 2**15  # Resizing takes memory by the length of a side too.

# Ours is the lower limit, and gives a clearer message.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning, module="PIL")


def decode(source: bytes | Image.Image) -> Image.Image:
    """Of an animation, the first frame. The size is checked before any pixel is decoded."""
    try:
        is_file = isinstance(source, bytes)
        image = Image.open(io.BytesIO(source), formats=FORMATS) if is_file else source
        if 0 < image.width * image.height <= MAX_PIXELS and max(image.size) <= MAX_SIDE:
            image.load()
            with contextlib.suppress(Exception):  # Damaged EXIF data leaves the pixels usable.
                image = ImageOps.exif_transpose(image)
            return _as_rgb(image)
        size = f"{image.width} by {image.height}"
    except Image.DecompressionBombError:
        size = "too many"
    except Image.UnidentifiedImageError:
        raise InvalidRequest("It is not a JPEG, PNG, WebP, GIF or BMP file.") from None
    except Exception as error:  # Damage surfaces as almost any type.
        raise InvalidRequest(f"Its file is damaged: {str(error)[:200]}.") from None
    raise InvalidRequest(
        f"It has {size} pixels; the limits are {MAX_PIXELS} in all and {MAX_SIDE} a side."
    )


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I;16"):  # Pillow would clip these values, not scale them.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:  # Or else black text on a clear ground would vanish.
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
