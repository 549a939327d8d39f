"""Reading JSON Lines from a file or a stream, in batches that do not wait for more than a moment."""

import queue
import threading
import time
from collections.abc import Iterator
from typing import IO

from acc_ray.core.values import Json, parse_json

MAX_LINE_BYTES, MOST, EVERY = 2**20, 10_000, 1.0


def batches(file: IO[bytes]) -> Iterator[list[Json]]:
    """A line that is no JSON comes as None."""
    lines: queue.Queue[bytes | None] = queue.Queue(MOST)

    def read() -> None:
        try:
            while line := file.readline(MAX_LINE_BYTES):
                lines.put(line)
        finally:
            lines.put(None)

    threading.Thread(target=read, daemon=True).start()
    line: bytes | None = b""
    while line is not None:
        batch, until = list[Json](), time.monotonic() + EVERY
        try:
            while len(batch) < MOST and time.monotonic() < until and (line := lines.get(timeout=EVERY)) is not None:
                batch += [_parsed(line)] if line.strip() else []
        except queue.Empty:
            pass
        if batch:
            yield batch


def _parsed(line: bytes) -> Json:
    try:
        return parse_json(line.decode("utf-8-sig"))
    except ValueError:
        return None
