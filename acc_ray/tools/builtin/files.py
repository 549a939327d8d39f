"""Files and search inside a workspace. The docstrings are what the model reads."""

import re
import stat
import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from fnmatch import fnmatch
from itertools import islice
from typing import Annotated

import re2
from pydantic import AfterValidator, Field

from acc_ray.core.display import clock
from acc_ray.core.errors import ToolError
from acc_ray.core.pii import kinds_in
from acc_ray.governance.secrets import mask
from acc_ray.tools.workspace import MAX_FILE_BYTES, Workspace, normal

MAX_FOUND = 1000
MAX_LINE_CHARS = 300
SEARCH_SECONDS = 20
# Under a schema, the pattern keeps a small model from making up an absolute path.
Path = Annotated[str, AfterValidator(normal), Field(json_schema_extra={"pattern": '^[^/"][^"]*$'})]
Lines = Annotated[int, Field(ge=1, le=10_000)]


class Files:
    def __init__(self, workspace: Workspace, redacted: Sequence[str]) -> None:
        self._workspace, self._redacted = workspace, redacted

    def fs_read(self, path: Path) -> str:
        """Read a text file."""
        return self._text(path)

    def read_text_head(self, path: Path, lines: Lines = 20) -> str:
        """Read the first lines of a text file."""
        with self._workspace.reading(path) as file:
            return _decoded(path, b"".join(file.read(MAX_FILE_BYTES).splitlines(keepends=True)[:lines]))

    def read_text_tail(self, path: Path, lines: Lines = 20) -> str:
        """Read the last lines of a text file."""
        with self._workspace.reading(path) as file:
            file.seek(max(file.seek(0, 2) - MAX_FILE_BYTES, 0))
            return _decoded(path, b"".join(deque(file, lines)))

    def fs_write(self, path: Path, content: str) -> str:
        """Create a text file, or replace all of one."""
        if len(encoded := content.encode()) > MAX_FILE_BYTES:
            raise ToolError(f"{path}: the content is over the limit of {MAX_FILE_BYTES:,} bytes.")
        labelled = [kind for kind in self._redacted if f"<{kind.upper()}>" in content]
        if labelled and kinds_in((self._workspace.load(path)[0] or b"").decode(errors="replace"), labelled):
            advice = "Use fs_edit on the other passages, or write to a new file."
            raise ToolError(f"{path}: labels would take the place of personal data that you cannot see. {advice}")
        self._workspace.store(path, encoded)
        return f"Wrote {len(encoded):,} bytes to {path}."

    def fs_edit(self, path: Path, old: Annotated[str, Field(min_length=1)], new: str) -> str:
        """Replace one passage of a text file. `old` must stand in it exactly once."""
        content, _ = self._workspace.load(path)
        if content is None:
            raise ToolError(f"{path}: No such file. Create it with fs_write.")
        if content.count(b"\r\n") == content.count(b"\n") > 0:  # models write \n whatever they read
            old, new = (text.replace("\r\n", "\n").replace("\n", "\r\n") for text in (old, new))
        if (count := content.count(old.encode())) != 1:
            raise ToolError(f"{path}: `old` stands in it {count} times. Quote a passage that stands there once.")
        self._workspace.store(path, content.replace(old.encode(), new.encode()))
        return f"Edited {path}."

    def ls_dir(self, path: Path = ".") -> str:
        """List a folder. The names of folders end in /."""
        entries = self._workspace.entries(path)
        return _listing((name + "/" * stat.S_ISDIR(status.st_mode) for name, status in entries), "The folder is empty.")

    def stat_path(self, path: Path) -> dict[str, object]:
        """Give the kind, size and time of change of a file or folder."""
        status = self._workspace.status(path)
        kinds = {stat.S_IFREG: "file", stat.S_IFDIR: "folder", stat.S_IFLNK: "link"}
        kind = kinds.get(stat.S_IFMT(status.st_mode), "other")
        return {"kind": kind, "bytes": status.st_size, "modified": clock(status.st_mtime)}

    def find_files(self, pattern: str, path: Path = ".") -> str:
        """Find the files under a folder whose name or path fits a pattern such as *.md."""
        return _listing(self._matching(path, pattern), "No file fits.")

    def grep_text(self, pattern: str, path: Path = ".", glob: str = "*") -> str:
        """Find the lines that match a regular expression, in a file or in all files under a folder."""
        options = re2.Options()
        options.log_errors = False
        try:
            search = re2.compile(f"(?m){pattern}", options).search  # its time is linear, whatever the pattern
        except re2.error:
            advice = "Put a backslash before a bracket that is meant as text. There is no look-around."
            raise ToolError(f"{pattern!r} is not an RE2 pattern. {advice}") from None

        def found() -> Iterator[str]:
            unread = 0
            for name in self._matching(path, glob):
                try:
                    text = mask(self._text(name)).replace("\r\n", "\n")  # masked now, before a cut splits a secret
                except ToolError:
                    unread += 1
                    continue
                lines = enumerate(text.removesuffix("\n").split("\n"), 1) if search(text) else ()
                yield from (f"{name}:{number}: {line[:MAX_LINE_CHARS]}" for number, line in lines if search(line))
            if unread:
                yield f"[Not searched, as binary, too large or unreadable: {unread} of the files.]"

        return _listing(found(), "No line matches.")

    def _text(self, path: str) -> str:
        with self._workspace.reading(path) as file:
            if len(content := file.read(MAX_FILE_BYTES + 1)) > MAX_FILE_BYTES:
                raise ValueError(f"it is over the limit of {MAX_FILE_BYTES:,} bytes. Read its head or its tail")
        return _decoded(path, content)

    def _matching(self, path: str, pattern: str) -> Iterator[str]:
        deadline = time.monotonic() + SEARCH_SECONDS
        braces = re.fullmatch(r"([^{]*)\{([^}]*)\}(.*)", pattern)
        patterns = [braces[1] + each + braces[3] for each in braces[2].split(",")] if braces else [pattern]
        forms = {form for each in patterns for form in (each, each.replace("**/", ""))}
        for name in self._workspace.files(path):
            if time.monotonic() > deadline:
                raise ToolError(f"The search took over {SEARCH_SECONDS} s. Search a smaller folder.")
            tails = (name, name.removeprefix(f"{path}/"), name.rpartition("/")[2])
            if any(fnmatch(tail, form) for tail in tails for form in forms):
                yield name


def _decoded(path: str, content: bytes) -> str:
    with suppress(UnicodeDecodeError):
        if b"\0" not in content:
            return content.decode("utf-8-sig")
    raise ToolError(f"{path}: it is not UTF-8 text.")


def _listing(lines: Iterable[str], if_none: str) -> str:
    first = [*islice(lines, MAX_FOUND + 1)]
    more = [f"[More than {MAX_FOUND:,}. Narrow it down.]"] if len(first) > MAX_FOUND else []
    return "\n".join(first[:MAX_FOUND] + more) or if_none
