"""Personal data that has a form: finding it in text, and putting a label in its place."""

import re
from collections.abc import Callable, Sequence
from typing import Annotated, Any, Literal

import msgspec
from pydantic import BeforeValidator

from acc_ray.core.spec import LOWER, Spec
from acc_ray.core.values import Json, as_text, parse_json

Kind = Annotated[Literal["email", "iban", "card", "ssn", "phone", "ip"], LOWER]
Handling = Annotated[Literal["allow", "redact", "ask", "deny"], LOWER]


class Pii(Spec):
    """What a role does about personal data in what its model reads, and in its answers."""

    input: Handling = "allow"
    output: Handling = "allow"
    kinds: Sequence[Kind] = ("email", "iban", "card", "ssn", "phone")


def _one_word_for_both(given: Any) -> Any:
    return given if isinstance(given, dict | Pii) else {"input": given, "output": given}


PiiChoice = Annotated[Pii, BeforeValidator(_one_word_for_both)]


def _passes_luhn(found: str) -> bool:
    digits = [int(digit) for digit in reversed(found) if digit.isdigit()]
    is_grouped_as_a_card = re.fullmatch(r"\d{13,19}|\d{4}([ -])\d{4,6}(?:\1\d{3,5}){1,3}", found) and len(digits) >= 13
    return (
        bool(is_grouped_as_a_card)
        and (sum(digits[::2]) + sum(sum(divmod(2 * digit, 10)) for digit in digits[1::2])) % 10 == 0
    )


def _passes_mod_97(found: str) -> bool:
    compact = found.replace(" ", "")
    return len(compact) >= 15 and int("".join(str(int(sign, 36)) for sign in compact[4:] + compact[:4])) % 97 == 1


_OCTET = r"(?:25[0-5]|2[0-4]\d|1?\d?\d)"
# Every repeat is bounded, so the time is linear.
_FORMS: dict[str, tuple[str, Callable[[str], bool] | None]] = {
    "email": (r"(?<![\w.+%-])(?!git@)[\w.+%-]{1,64}@(?!\dx\.)[\w-]{1,63}(?:\.[\w-]{1,63}){0,8}\.[^\W\d_]{2,24}", None),
    "iban": (r"\b[A-Za-z]{2}[0-9]{2}(?: ?[A-Za-z0-9]{4}){2,7}(?: ?[A-Za-z0-9]{1,3})?\b", _passes_mod_97),
    "card": (r"(?<!\d)(?<!\d\.)[2-6][0-9]{3}(?:[ -]?[0-9]){9,15}(?!\d)", _passes_luhn),
    "ssn": (r"(?<![\w-])(?!000|666|9)\d{3}([- ])(?!00)\d\d\1(?!0000)\d{4}(?![\w-])", None),
    "phone": (
        r"(?<![\w+])(?:\+(?!\d{4,15}\.\d)\d(?:[ ().-]{0,2}\d){7,14}|(?:\(\d{3}\) ?|\d{3}[ .-])\d{3}[ .-]\d{4})(?!\d)",
        None,
    ),
    "ip": (rf"(?<![\w.])(?:{_OCTET}\.){{3}}{_OCTET}(?!\.?\d)", None),
}


def redact(text: str, kinds: Sequence[str]) -> str:
    # JSON's escapes for white space end in a letter, which would hide the start of what follows.
    pieces = re.split(r"(\\[nrt])", text)
    for kind in _FORMS:
        if kind in kinds:
            pieces[::2] = [_redact_kind(kind, piece) for piece in pieces[::2]]
    return "".join(pieces)


def redact_answer(text: str, kinds: Sequence[str]) -> str:
    """JSON stays JSON, and its escapes hide nothing."""
    try:
        value = parse_json(text)
    except ValueError:
        return redact(text, kinds)
    redacted = _redact_value(value, kinds)
    return text if redacted == value else msgspec.json.encode(redacted).decode()


def kinds_in(text: str, kinds: Sequence[str]) -> list[str]:
    return [kind for kind in kinds if redact(text, [kind]) != text]


def _redact_value(value: Json, kinds: Sequence[str]) -> Json:
    if isinstance(value, list):
        return [_redact_value(inner, kinds) for inner in value]
    if isinstance(value, dict):
        redacted: dict[str, Json] = {}
        for position, (key, inner) in enumerate(value.items(), 1):
            name = redact(key, kinds)
            redacted[f"{name} {position}" if name in redacted else name] = _redact_value(inner, kinds)
        return redacted
    return value if (text := redact(as_text(value), kinds)) == as_text(value) else text


def _redact_kind(kind: str, text: str) -> str:
    pattern, check = _FORMS[kind]
    search, kept, done, position = re.compile(pattern).search, [], 0, 0
    while match := search(text, position):
        found = match[0]
        while check and found and not check(found):  # it may have caught the groups after it too
            found = shorter if len(shorter := found[: max(found.rfind(" "), found.rfind("-"), 0)]) >= 13 else ""
        if found:
            kept += [text[done : match.start()], f"<{kind.upper()}>"]
            done = match.start() + len(found)
        position = max(done, match.start() + 1)
    return "".join([*kept, text[done:]])
