"""Images that come with a task."""

import re
from base64 import b64encode

from acc_ray.core.errors import BadInput
from acc_ray.core.events import Value

MAX_IMAGES = 8
MAX_IMAGE_BYTES = 5 * 2**20
_SIGNATURES = {"png": rb"\x89PNG\r\n", "jpeg": rb"\xff\xd8\xff", "gif": rb"GIF8[79]a", "webp": rb"(?s)RIFF....WEBP"}


class Image(Value, frozen=True):
    media_type: str
    base64: str

    @classmethod
    def of(cls, content: bytes) -> "Image":
        return cls(media_type(content), b64encode(content).decode())


def media_type(content: bytes) -> str:
    if len(content) > MAX_IMAGE_BYTES:
        raise BadInput(f"it is over the limit of {MAX_IMAGE_BYTES:,} bytes. Scale it down.")
    for kind, signature in _SIGNATURES.items():
        if re.match(signature, content):
            return f"image/{kind}"
    raise BadInput("it is not a PNG, JPEG, GIF or WebP image. Convert it to one of those.")
