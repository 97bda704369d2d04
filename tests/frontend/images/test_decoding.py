"""Files as people send them, and files that cannot be served."""

import io
import struct
import zlib
from random import Random

import numpy as np
import pytest
from PIL import Image, ImageOps

from surefoot.core.errors import InvalidRequest
from surefoot.frontend.images.decoding import decode
from tests.tiny_vision import file_of, picture

PHOTO = picture(0)
GREY = PHOTO.convert("L")


def exif(orientation):
    data = Image.Exif()
    data[0x0112] = orientation
    return data


def cleared(image):
    """With a left half that is black but wholly clear, and as a viewer shows that."""
    clear, shown = image.convert("RGBA"), image.convert("RGB")
    clear.paste((0, 0, 0, 0), (0, 0, 30, 40))
    shown.paste("white", (0, 0, 30, 40))
    return clear, shown


CLEAR, SHOWN = cleared(PHOTO)
FILES = {
    "jpeg": (file_of(PHOTO, "JPEG", quality=95), PHOTO),
    "progressive": (file_of(PHOTO, "JPEG", quality=95, progressive=True), PHOTO),
    "on its side": (
        file_of(PHOTO.rotate(90, expand=True), "JPEG", quality=95, exif=exif(6)),
        PHOTO,
    ),
    "upside down": (file_of(PHOTO.rotate(180), "WEBP", lossless=True, exif=exif(3)), PHOTO),
    "damaged exif": (file_of(PHOTO, "JPEG", quality=95, exif=b"Exif\0\0MM\0*junk"), PHOTO),
    "two views": (file_of(PHOTO, "MPO", quality=95, save_all=True, append_images=[GREY]), PHOTO),
    "cmyk": (file_of(PHOTO.convert("CMYK"), "JPEG", quality=95), PHOTO),
    "grey": (file_of(GREY, "JPEG", quality=95), GREY),
    "16 bits": (file_of(Image.fromarray(np.asarray(GREY).astype(np.uint16) * 257)), GREY),
    "alpha": (file_of(CLEAR), SHOWN),
    "grey with alpha": (file_of(cleared(GREY)[0].convert("LA")), cleared(GREY)[1]),
    "palette": (file_of(PHOTO.quantize()), PHOTO),
    "palette with alpha": (file_of(CLEAR.quantize()), SHOWN),
    "webp with alpha": (file_of(CLEAR, "WEBP", quality=95), SHOWN),
    "animation": (file_of(PHOTO, "GIF", save_all=True, append_images=[picture(1)]), PHOTO),
    "bmp": (file_of(PHOTO, "BMP"), PHOTO),
}


@pytest.mark.filterwarnings("ignore:.*EXIF")
@pytest.mark.parametrize("kind", FILES)
def test_a_file_is_read_as_a_viewer_shows_it(kind):
    data, shown = FILES[kind]
    ours, theirs = np.asarray(decode(data), float), np.asarray(shown.convert("RGB"), float)
    assert ours.shape == theirs.shape and np.abs(ours - theirs).mean() < 8


@pytest.mark.parametrize("orientation", range(1, 9))
def test_each_orientation_is_undone_whatever_the_other_tags_hold(orientation):
    plain = file_of(PHOTO, "JPEG", exif=exif(orientation))
    tags = struct.pack(">HHIHH", 0x0112, 3, 1, orientation, 0)
    tags += struct.pack(">HHI4s", 0x011A, 2, 3, b"72")  # A resolution as text.
    odd = file_of(PHOTO, "JPEG", exif=b"Exif\0\0MM\0*\0\0\0\x08\0\x02" + tags + bytes(4))
    expected = ImageOps.exif_transpose(Image.open(io.BytesIO(plain)))
    assert decode(odd).tobytes() == decode(plain).tobytes() == expected.tobytes()


def png_header(width, height):
    """A few bytes that claim a size."""
    data, header = file_of(PHOTO), b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "not a JPEG"),
        (b"<svg/>", "not a JPEG"),
        (file_of(PHOTO, "TIFF"), "not a JPEG"),
        (FILES["jpeg"][0][:-300], "damaged"),
        (file_of(PHOTO)[:500], "damaged"),
        (png_header(9000, 9000), "9000 by 9000 pixels; the limits"),
        (png_header(40_000, 1), "40000 by 1 pixels"),
        (png_header(2**30, 2**30), "too many pixels"),
    ],
    ids=range(8),
)
def test_a_bad_file_is_refused_with_its_cause(data, cause):
    with pytest.raises(InvalidRequest, match=cause):
        decode(data)


@pytest.mark.filterwarnings("ignore")
def test_random_damage_gives_pixels_or_a_refusal():
    random, outcomes = Random(0), set()
    for data, _ in FILES.values():
        for _ in range(10):
            damaged = bytearray(data)
            damaged[random.randrange(min(len(data), 400))] = random.randrange(256)
            try:
                outcomes.add(decode(bytes(damaged)).mode)
            except InvalidRequest:
                outcomes.add("refused")
    assert outcomes == {"RGB", "refused"}
