"""A document as passages, each with its place: a page, a heading or a range of lines."""

import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import PurePath

from acc_ray.core.values import parse_json
from acc_ray.tools.builtin.pages import text_of

MAX_BYTES = 16 * 2**20
MAX_PASSAGES = 20_000
PASSAGE_CHARS = 900  # about what the embedder reads
PDF_SECONDS = 60
Passage = tuple[str, str]  # place and text
_HEADING = re.compile(r"#{1,6} +(\S.{0,79})")


def passages_of(name: str, content: bytes) -> list[Passage]:
    """Raises ValueError, in words for a person or a model."""
    ending = PurePath(name).suffix.lower()
    if len(content) > MAX_BYTES:
        raise ValueError(f"it is over the limit of {MAX_BYTES:,} bytes. Split it")
    if content.startswith(b"%PDF"):
        pages = enumerate(_pdf_pages(content), 1)
        found = [(f"page {number}", text) for number, page in pages for _, _, text in _packed(page.splitlines())]
    elif ending in (".html", ".htm", ".xhtml"):
        parts = _packed(text_of(content, "text/html", None).splitlines())
        found = [(f"part {number}", text) for number, (_, _, text) in enumerate(parts, 1)]
    else:
        found = [*_by_lines(_decoded(content), is_markdown=ending in (".md", ".markdown"))]
    if not found:
        raise ValueError("it holds no text" + ". A scan needs OCR first" * content.startswith(b"%PDF"))
    if len(found) > MAX_PASSAGES:
        raise ValueError(f"it has more than {MAX_PASSAGES:,} passages. Split it")
    return found


def _decoded(content: bytes) -> str:
    try:
        if "\0" not in (text := content.decode("utf-8-sig")):
            return text
    except UnicodeDecodeError:
        pass
    raise ValueError("it is not a PDF, nor UTF-8 text, Markdown or HTML. Save it as one of those")


def _by_lines(text: str, is_markdown: bool) -> Iterator[Passage]:
    lines, in_code, starts = text.splitlines(), False, [0]
    for number, line in enumerate(lines if is_markdown else ()):
        in_code ^= line.startswith("```")
        starts += [number] if number and not in_code and _HEADING.match(line) else []
    for start, end in zip(starts, [*starts[1:], len(lines)], strict=True):
        heading = _HEADING.match(lines[start]) if is_markdown and lines else None
        for first, last, passage in _packed(lines[start:end]):
            place = f"lines {start + first}-{start + last}"
            yield (f"{heading[1].strip()}, {place}" if heading else place), passage


def _packed(lines: list[str]) -> Iterator[tuple[int, int, str]]:
    """Runs of lines of up to a passage's length, with their first and last numbers. A paragraph's end is preferred."""
    held: list[tuple[int, str]] = []
    size = 0
    for number, line in enumerate(lines, 1):
        for piece in re.findall(rf".{{1,{PASSAGE_CHARS}}}(?:\s|$)|.{{{PASSAGE_CHARS}}}", line.strip()) or [""]:
            if held and (size + len(piece) > PASSAGE_CHARS or (not piece and size > PASSAGE_CHARS // 2)):
                yield held[0][0], held[-1][0], "\n".join(text for _, text in held)
                held, size = [], 0
            if piece:
                held.append((number, piece.strip()))
                size += len(piece) + 1
    if held:
        yield held[0][0], held[-1][0], "\n".join(text for _, text in held)


def _pdf_pages(content: bytes) -> list[str]:
    """In a process of its own, since a crafted file can take any time and memory."""
    command = [sys.executable, "-P", "-m", "acc_ray.tools.builtin.pdf_text"]
    try:
        done = subprocess.run(command, input=content, capture_output=True, timeout=PDF_SECONDS)
    except subprocess.TimeoutExpired:
        raise ValueError(f"the PDF took over {PDF_SECONDS} s to read. Split it") from None
    if done.returncode:
        cause = done.stderr.decode(errors="replace").strip().rpartition("\n")[2].rpartition(": ")[2]
        raise ValueError(f"the PDF cannot be read ({cause:.200}). Save it again, with no password")
    return [*parse_json(done.stdout)]
