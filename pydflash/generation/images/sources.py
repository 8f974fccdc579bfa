"""Reads an image from where a chat's part says that it is, if that is allowed."""

import binascii
import os
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

from pydflash.errors import BadTypeError, BadValueError
from pydflash.generation.images.decoding import MAX_FILE_BYTES, Image, is_pillow_image


@dataclass(frozen=True)
class MediaAccess:
    """Where a string may lead, besides a data: URL. Strings may come from a client, and objects cannot."""

    media_path: str | os.PathLike[str] | None = None
    media_allow_urls: bool = False
    media_allow_private_urls: bool = False

    def __post_init__(self) -> None:
        if self.media_path is not None and not Path(self.media_path).expanduser().is_dir():
            raise BadValueError(f"media_path must be a folder, and {self.media_path} is none")

    def load(self, source: object) -> Image:
        """`source` is a URL, a file's content, a path object, or one of Pillow's images."""
        if isinstance(source, Image):
            return source
        if isinstance(source, str):
            source = self._read_url(source)
        elif isinstance(source, os.PathLike):
            source = _read_file(Path(source).expanduser())
        if isinstance(source, bytes | bytearray | memoryview):
            if len(data := bytes(source)) > MAX_FILE_BYTES:
                raise BadValueError(f"its file has more than {MAX_FILE_BYTES >> 20} MiB, which is the limit")
            return Image(data)
        if not is_pillow_image(source):
            kind = type(source).__name__
            raise BadTypeError(f"expected a URL, bytes, a pathlib.Path or a Pillow image, not {kind}")
        return Image(source)  # type: ignore[arg-type]

    def _read_url(self, url: str) -> bytes:
        scheme, colon, rest = url.strip().partition(":")
        match scheme.lower() + colon:
            case "data:":
                return _data_of(rest)
            case "file:":
                return self._read_media_file(unquote(rest.removeprefix("//")))
            case "http:" | "https:" if self.media_allow_urls or self.media_allow_private_urls:
                from pydflash.generation.images.download import download  # Its imports take long.

                return download(url.strip(), self.media_allow_private_urls)
            case "http:" | "https:":
                raise BadValueError(
                    "downloads are off; send a data: URL, or set media_allow_urls (--media-allow-urls)"
                )
        raise BadValueError(
            "expected a data:, http:, https: or file: URL; in Python, a file is named by a pathlib.Path"
        )

    def _read_media_file(self, name: str) -> bytes:
        """As in llama-server, a relative name starts from the folder."""
        if self.media_path is None:
            raise BadValueError("file: URLs are off; media_path (--media-path) names a folder for them")
        folder = Path(self.media_path).expanduser().resolve()
        try:
            if (path := Path(os.path.realpath(folder / name))).is_relative_to(folder):
                return _read_file(path)
        except (OSError, ValueError):
            pass  # The one message tells a client nothing about the files outside the folder.
        raise BadValueError(f"the media folder has no file {name!r:.200}")


def _data_of(url: str) -> bytes:
    """The media type is not read, since the file's content shows its format."""
    header, comma, data = url.partition(",")
    if not comma or not header.lower().endswith(";base64"):
        raise BadValueError("a data: URL must begin like data:image/png;base64,")
    try:
        # Encoders may break lines, leave the padding out, or use the alphabet for URLs.
        text = unquote(data).encode("ascii").translate(bytes.maketrans(b"-_", b"+/"), b" \t\r\n=")
        return binascii.a2b_base64(text + b"=" * (-len(text) % 4), strict_mode=True)
    except ValueError:
        raise BadValueError("its data is not base64") from None


def _read_file(path: Path) -> bytes:
    if path.exists() and not path.is_file():
        raise BadValueError(f"{path} is not a regular file")
    with path.open("rb") as file:
        return file.read(MAX_FILE_BYTES + 1)
