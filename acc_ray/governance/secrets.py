"""Secrets: named by a variable, read where they are used, and masked in all text that is stored or sent.

What is known here is state of the process, as its environment is.
"""

import json
import os
from base64 import b64encode
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from urllib.parse import quote, quote_plus

from acc_ray.core.credentials import SHORTEST_GUESSED, credential_in
from acc_ray.core.values import Json, map_text

SHORTEST_NAMED = 8  # a shorter value would be found in ordinary words

_withheld: dict[str, str] = {}
_masks: list[tuple[str, str]] = []  # each form of each value with its label, longest first


def read(name: str) -> str | None:
    """The variable NAME, or else the file that NAME_FILE points to."""
    value = _variable(name)
    if not value and (path := _variable(f"{name}_FILE")):
        try:
            value = Path(path).read_text(encoding="utf-8-sig").strip()
        except (OSError, UnicodeDecodeError):
            return None
    if len(value) >= SHORTEST_NAMED:
        _remember(name, value)
    return value or None


def missing(name: str) -> str:
    return f"{name} is not set where the agents run. Set it, or {name}_FILE, and run `acc down`, `acc up`."


def files_of(names: Iterable[str]) -> list[Path]:
    return [Path(path) for name in names if (path := _variable(f"{name}_FILE"))]


def learn(names: Iterable[str]) -> None:
    """From now on, mask these, and the value of any variable whose name and length mark it as a credential."""
    for name in names:
        read(name)
    for name, value in credentials().items():
        for part in (value, value.partition(":")[2]):  # a login, and its password alone
            if len(part) >= SHORTEST_GUESSED and not value.startswith(("/", "~", "./")):
                _remember(name, part)


def credentials() -> dict[str, str]:
    """The variables that look like credentials, each with its secret part."""
    return {name: found for name in (*os.environ, *_withheld) if (found := credential_in(name, _variable(name)))}


def withhold(names: Collection[str]) -> None:
    """Take just these out of the environment, where a tool or a program that it starts would find them."""
    for name in [*_withheld]:
        if name not in names:
            os.environ[name] = _withheld.pop(name)
    for name in os.environ.keys() & names:
        _withheld[name] = os.environ.pop(name)


def mask(text: str) -> str:
    for form, label in _masks:
        text = text.replace(form, label)
    return text


def mask_so_far(text: str) -> str:
    """For text that is still growing: without an end that may be the start of a secret."""
    end = len(text := mask(text))
    for form, _ in _masks:
        start = text.find(form[0], max(len(text) - len(form), 0))
        while start >= 0 and not form.startswith(text[start:]):
            start = text.find(form[0], start + 1)
        end = end if start < 0 else min(end, start)
    return text[:end]


def label_in(text: str) -> str | None:
    return next((label for _, label in _masks if label in text), None)


def mask_json(value: Json) -> Json:
    return map_text(mask, value) if _masks else value


def found_in(content: bytes) -> str | None:
    """The label of a secret that the content holds."""
    return next((label for form, label in _masks if form.encode(errors="replace") in content), None)


def _variable(name: str) -> str:
    return (os.environ.get(name) or _withheld.get(name, "")).strip()


def _remember(name: str, value: str) -> None:
    global _masks
    if all(value != form for form, _ in _masks):
        raw = value.encode(errors="surrogateescape")
        lines = (line for line in value.splitlines() if len(line) >= SHORTEST_GUESSED and not line.startswith("---"))
        encoded = (json.dumps(value)[1:-1], quote(raw), quote_plus(raw), *_in_base64(raw))
        new = dict.fromkeys([value, *encoded, *lines], f"[secret:{name}]")
        _masks = sorted((new | dict(_masks)).items(), key=lambda pair: -len(pair[0]))


def _in_base64(raw: bytes) -> Iterator[str]:
    """By itself, and inside longer text, where its form depends on how many bytes come before it."""
    yield b64encode(raw).decode().rstrip("=")
    for before in range(3):
        yield b64encode(bytes(before) + raw).decode()[(0, 2, 3)[before] : (before + len(raw)) * 4 // 3]
