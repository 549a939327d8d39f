"""Personal data that has a form: finding it in text, and putting a label in its place."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Annotated, Any, Literal

import msgspec
from pydantic import BeforeValidator

from acc_ray.core.spec import LOWER, Spec
from acc_ray.core.values import parse_json

Kind = Annotated[Literal["email", "iban", "card", "ssn", "phone", "ip"], LOWER]
Handling = Annotated[Literal["allow", "redact", "ask", "deny"], LOWER]


class Pii(Spec):
    """What a role does about personal data in what its model reads, and in its answers."""

    input: Handling = "allow"
    output: Handling = "allow"
    kinds: Sequence[Kind] = ("email", "iban", "card", "ssn", "phone")


PiiChoice = Annotated[
    Pii, BeforeValidator(lambda given: {"input": given, "output": given} if isinstance(given, str) else given)
]


def _passes_luhn(found: str) -> bool:
    digits = [int(digit) for digit in reversed(found) if digit.isdigit()]
    return (sum(digits[::2]) + sum(sum(divmod(2 * digit, 10)) for digit in digits[1::2])) % 10 == 0


def _passes_mod_97(found: str) -> bool:
    compact = found.replace(" ", "")
    return len(compact) >= 15 and int("".join(str(int(sign, 36)) for sign in compact[4:] + compact[:4])) % 97 == 1


_OCTET = r"(?:25[0-5]|2[0-4]\d|1?\d?\d)"
# Every repeat is bounded, so the time is linear. A form with a checksum may have caught the word after it too.
_FORMS: dict[str, tuple[str, Callable[[str], bool] | None]] = {
    "email": (r"(?<![\w.+%-])[\w.+%-]{1,64}@[\w-]{1,63}(?:\.[\w-]{1,63}){0,8}\.[^\W\d_]{2,24}", None),
    "iban": (r"\b[A-Za-z]{2}[0-9]{2}(?: ?[A-Za-z0-9]{4}){2,7}(?: ?[A-Za-z0-9]{1,3})?\b", _passes_mod_97),
    "card": (r"(?<![\d.])[2-6][0-9]{3}(?:[ -]?[0-9]){9,15}(?!\d)", _passes_luhn),
    "ssn": (r"(?<![\w-])(?!000|666|9)\d{3}([- ])(?!00)\d\d\1(?!0000)\d{4}(?![\w-])", None),
    "phone": (r"(?<![\w+])(?:\+\d(?:[ ().-]{0,2}\d){7,14}|(?:\(\d{3}\) ?|\d{3}[ .-])\d{3}[ .-]\d{4})(?!\d)", None),
    "ip": (rf"(?<![\w.])(?:{_OCTET}\.){{3}}{_OCTET}(?!\.?\d)", None),
}


def redact(text: str, kinds: Sequence[str]) -> str:
    for kind, (pattern, check) in _FORMS.items():
        if kind in kinds:
            # JSON's escapes for white space end in a letter, which would hide the start of what follows.
            pieces = re.split(r"(\\[nrt])", text)
            text = "".join(re.sub(pattern, partial(_label, kind, check), piece) for piece in pieces)
    return text


def redact_answer(text: str, kinds: Sequence[str]) -> str:
    """JSON is read first, since its escapes could hide a match."""
    if "\\u" in text:
        with suppress(ValueError):
            text = msgspec.json.encode(parse_json(text)).decode()
    return redact(text, kinds)


def kinds_in(text: str, kinds: Sequence[str]) -> list[str]:
    return [kind for kind in kinds if redact(text, [kind]) != text]


def _label(kind: str, check: Callable[[str], bool] | None, match: "re.Match[Any]") -> str:
    found = head = match[0]
    while check and not check(head):
        if len(head := re.sub(r"[ -]?[^ -]*$", "", head, count=1)) < 13:
            return str(found)
    return f"<{kind.upper()}>{found[len(head) :]}"
