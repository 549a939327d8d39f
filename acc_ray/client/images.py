"""Reading the images that a caller attaches."""

import os
from collections.abc import Sequence
from pathlib import Path

from acc_ray.core.errors import BadInput
from acc_ray.core.images import MAX_IMAGE_BYTES, MAX_IMAGES, media_type

ImageSource = str | os.PathLike[str] | bytes


def read_images(sources: Sequence[ImageSource]) -> tuple[bytes, ...]:
    if not isinstance(sources, list | tuple) or len(sources) > MAX_IMAGES:
        raise BadInput(f"images takes a list of up to {MAX_IMAGES} paths or bytes.")
    return tuple(_read(number, source) for number, source in enumerate(sources, 1))


def _read(number: int, source: ImageSource) -> bytes:
    try:
        if isinstance(source, bytes):
            content = source
        else:
            with Path(source).expanduser().open("rb") as file:
                content = file.read(MAX_IMAGE_BYTES + 1)
        media_type(content)
        return content
    except (OSError, TypeError, ValueError) as error:
        name = number if isinstance(source, bytes) else f"{source!s:.200}"
        raise BadInput(f"Image {name} cannot be attached: {getattr(error, 'strerror', None) or error}") from None
