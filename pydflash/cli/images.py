"""The images of --image and /image."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydflash.errors import BadValueError
from pydflash.generation import GeneratorInfo
from pydflash.generation.images.decoding import Image
from pydflash.generation.images.sources import MediaAccess


def image_names(value: str) -> list[str]:
    """Commas part names, as in llama.cpp, unless a file has the whole name."""
    return [value] if os.path.exists(value) else value.split(",")


def read_image(name: str) -> Image:
    try:
        return MediaAccess().load(Path(name))
    except BadValueError as error:
        raise BadValueError(f"the image {name} is refused: {error}") from None


def require_projector(info: GeneratorInfo) -> None:
    if not info.mmproj:
        raise BadValueError(f"{info.target.name} has no projector to read images with; --mmproj names one")


def user_message(text: str, images: Sequence[Image]) -> dict[str, Any]:
    parts = [*({"type": "image", "image": image} for image in images), {"type": "text", "text": text}]
    return {"role": "user", "content": parts if images else text}
