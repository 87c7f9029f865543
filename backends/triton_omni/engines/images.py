"""Pictures from a request's bytes, and PNG files."""

import io
from collections.abc import Callable
from typing import TypeVar

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from triton_omni.protocol.errors import RequestError, Status, invalid

T = TypeVar("T")

# Pillow knows many more, and hands some to outside programs.
_FORMATS = ["PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF"]


def decode(file: bytes | memoryview, name: str, max_pixels: int, mode: str = "RGB") -> Image.Image:
    """As a person sees it: upright, and over white unless `mode` has an alpha channel."""
    return _read(
        file, name, max_pixels, lambda picture: picture if mode == "RGBA" else _flat(picture).convert(mode)
    )


def decode_mask(file: bytes | memoryview, name: str, max_pixels: int) -> Image.Image:
    """White is to be painted. In a mask with transparency, what is transparent is."""

    def mask(picture: Image.Image) -> Image.Image:
        alpha = picture.getchannel("A")
        return picture.convert("L") if alpha.getextrema() == (255, 255) else ImageOps.invert(alpha)

    return _read(file, name, max_pixels, mask)


def png(picture: Image.Image) -> bytes:
    file = io.BytesIO()
    picture.save(file, "PNG", compress_level=1)  # higher levels take far longer, to save a tenth
    return file.getvalue()


def _read(file: bytes | memoryview, name: str, max_pixels: int, convert: Callable[[Image.Image], T]) -> T:
    try:
        with Image.open(io.BytesIO(file), formats=_FORMATS) as opened:
            if opened.width * opened.height > max_pixels:
                raise Image.DecompressionBombError
            picture = ImageOps.exif_transpose(opened)
        if picture.mode.startswith("I"):  # 16 bits, which `convert` would clip
            picture = Image.fromarray((np.asarray(picture).clip(0, 65535) >> 8).astype(np.uint8))
        return convert(picture.convert("RGBA"))
    except Image.DecompressionBombError:
        raise RequestError(Status.TOO_LARGE, f"{name} has more than {max_pixels:,} pixels") from None
    except UnidentifiedImageError:
        cause = f"it is none of {', '.join(_FORMATS)}" if len(file) else "the file is empty"
        raise invalid(f"{name} is not a picture ({cause})") from None
    except Exception as error:  # Pillow's decoders raise many types
        raise invalid(f"{name} is not a whole picture ({error})") from None


def _flat(picture: Image.Image) -> Image.Image:
    return Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture)
