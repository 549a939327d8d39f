"""A program: from a PDF on standard input to the text of its pages, as JSON."""

import io
import json
import resource
import sys

MAX_MEMORY = 2 * 2**30

if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY, MAX_MEMORY))
    from pypdf import PdfReader

    pages = PdfReader(io.BytesIO(sys.stdin.buffer.read())).pages
    json.dump([page.extract_text().encode(errors="replace").decode() for page in pages], sys.stdout)
