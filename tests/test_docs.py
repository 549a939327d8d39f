"""The examples in the docs, run as a reader would run them."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import ACC, ROOT, write

PAGES = [*sorted(ROOT.glob("*.md")), ROOT / "clusters" / "edge" / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return re.findall(r"^```(python|yaml|sh)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_the_examples_run(page, weights, monkeypatch):
    """A block that starts with a file's name is that file. A page's other Python blocks make one script."""
    if page.name == "backup.md":  # its example restores into a second home, where PostgreSQL needs a second database
        monkeypatch.delenv("ACC_JOURNAL_URL", raising=False)
    script, environment = "", os.environ | {"PATH": f"{Path(ACC).parent}:{os.environ['PATH']}"}
    try:
        for language, text in examples(page):
            if named := re.match(r"# (\S+\.(?:py|yaml))\n", text):
                write(named[1], text)
            elif language == "sh":
                subprocess.run(["sh", "-ec", text], check=True, env=environment)
            else:
                assert language == "python", "a YAML example starts with the name of its file"
                script += text
    finally:
        subprocess.run([ACC, "down"], check=True)
    subprocess.run([sys.executable, write("example.py", script)], check=True, env=environment)


@pytest.mark.parametrize("page", sorted({*PAGES, *ROOT.glob("clusters/*/README.md")}), ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        found = page.parent / target if target else page
        assert found.exists(), target
        text = found.read_text() if anchor else ""
        headings = [
            re.sub(r"[^\w -]", "", line).strip().lower().replace(" ", "-")
            for line in re.findall(r"^#+ .*", text, re.MULTILINE)
        ]
        assert not anchor or anchor in headings, f"{target}#{anchor}"


def test_the_generated_pages_are_those_of_the_code():
    for name, text in runpy.run_path(str(ROOT / "docs" / "generate.py"))["pages"]().items():
        assert (ROOT / "docs" / name).read_text() == text, "Run `make docs`."
