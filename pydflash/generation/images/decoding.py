"""Decodes image files with Pillow, within limits on their size."""

import hashlib
import io
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from pydflash.errors import BadValueError

if TYPE_CHECKING:
    import PIL.Image

FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")
MAX_FILE_BYTES = 64 << 20
MAX_PIXELS = 64_000_000
MAX_ASPECT_RATIO = 200

# A small file can hold very many pixels. So few images are decoded at once, and those of waiting requests
# keep their pixels only up to this total. The others are decoded again when the encoder needs them.
_KEPT_BYTES = 256 << 20
_decoders = threading.Semaphore(4)
_kept_pixels = weakref.WeakKeyDictionary["Image", bytes]()
_kept_lock = threading.Lock()


class Image:
    """An image that is known to decode. The prompt cache knows it by its `hash`."""

    def __init__(self, source: "bytes | PIL.Image.Image") -> None:
        """`source` is the content of an image file, or one of Pillow's images."""
        self._file = source if isinstance(source, bytes) else b""
        self.width, self.height, pixels = _decode(source)
        self._own_pixels = None if self._file else pixels
        identity = hashlib.sha256(b"file" if self._file else f"{self.width}x{self.height}:".encode())
        identity.update(self._file or pixels)
        self.hash = identity.hexdigest()
        with _kept_lock:
            if self._file and sum(map(len, _kept_pixels.values())) + len(pixels) <= _KEPT_BYTES:
                _kept_pixels[self] = pixels

    def rgb(self) -> bytes:
        """Three bytes for each pixel, row by row."""
        return self._own_pixels or _kept_pixels.get(self) or _decode(self._file)[2]


def is_pillow_image(value: object) -> bool:
    import PIL.Image

    return isinstance(value, PIL.Image.Image)


def _decode(source: "bytes | PIL.Image.Image") -> tuple[int, int, bytes]:
    """The image as a viewer shows it: turned as its EXIF data says, and on white where it is transparent."""
    import PIL.ExifTags
    import PIL.Image
    import PIL.ImageOps

    with _decoders, _refusing_broken_files():
        image = PIL.Image.open(io.BytesIO(source), formats=FORMATS) if isinstance(source, bytes) else source
        _check_size(*image.size)
        if image.getexif().get(PIL.ExifTags.Base.Orientation, 1) != 1:
            image = PIL.ImageOps.exif_transpose(image)
        if image.mode.startswith("I;16"):  # Pillow would clip these values at 255.
            image = image.convert("I").point(lambda value: value / 257)
        if image.has_transparency_data:
            image = PIL.Image.alpha_composite(
                PIL.Image.new("RGBA", image.size, "white"), image.convert("RGBA")
            )
        return *image.size, (image if image.mode == "RGB" else image.convert("RGB")).tobytes()


def _check_size(width: int, height: int) -> None:
    if not 0 < width * height <= MAX_PIXELS:
        raise BadValueError(f"it has {width} x {height} pixels, but the limit is {MAX_PIXELS:,} in all")
    if max(width, height) > MAX_ASPECT_RATIO * min(width, height):
        raise BadValueError(
            f"it has {width} x {height} pixels, but a side may be at most {MAX_ASPECT_RATIO} times the other"
        )


@contextmanager
def _refusing_broken_files() -> Iterator[None]:
    import PIL.Image

    try:
        yield
    except (BadValueError, MemoryError):
        raise
    except PIL.UnidentifiedImageError:
        raise BadValueError("it is not a PNG, JPEG, WebP, GIF or BMP file") from None
    except (PIL.Image.DecompressionBombError, PIL.Image.DecompressionBombWarning):
        raise BadValueError(f"it has more than {MAX_PIXELS:,} pixels, which is the limit") from None
    except Exception as error:  # Pillow's decoders raise many types.
        raise BadValueError(f"its file is damaged: {error}") from None
