"""Semantic versions, and the ranges of them that a pack may ask for."""

import operator
import re

from acc_ray.core.errors import BadInput

EXACT = r"[0-9]{1,9}\.[0-9]{1,9}\.[0-9]{1,9}(?:-[0-9A-Za-z.-]{1,60})?"
_BOUND = re.compile(r"(\^|~|>=|<=|>|<|=|)(([0-9]{1,9}(?:\.[0-9]{1,9}){0,2})(?:-[0-9A-Za-z.-]{1,60})?)")
_COMPARE = {">=": operator.ge, "<=": operator.le, ">": operator.gt, "<": operator.lt}
Order = tuple[list[int], bool, list[tuple[bool, int, str]]]


def order_of(version: str) -> Order:
    """1.10 comes after 1.9, and 1.0.0-rc.1 before 1.0.0."""
    release, _, early = version.partition("+")[0].partition("-")
    numbers = [*map(int, re.findall(r"[0-9]+", release))]
    labels = [
        (False, int(each), "") if each.isascii() and each.isdigit() else (True, 0, each) for each in early.split(".")
    ]
    return numbers + [0] * (3 - len(numbers)), not early, labels


def checked_range(text: str) -> str:
    """Empty for any version."""
    bounds = [] if text.strip() in ("*", "latest") else re.sub(r"(?<=[<>=]) +", "", text).replace(",", " ").split()
    if len(bounds) > 2 or not all(map(_BOUND.fullmatch, bounds)):
        raise BadInput(f"{text!r:.60} is no range of versions. Write it like 1.2.3, ^1.2, ~1.2 or '>=1.2 <2'.")
    return " ".join(bounds)


def is_in(version: str, versions: str) -> bool:
    """A pre-release is only in a range that names one."""
    return ("-" in versions or "-" not in version) and all(_meets(order_of(version), each) for each in versions.split())


def _meets(version: Order, bound: str) -> bool:
    found = _BOUND.fullmatch(bound)
    assert found
    sign, least, given = found[1], order_of(found[2]), [*map(int, found[3].split("."))]
    if sign in _COMPARE:
        return bool(_COMPARE[sign](version, least))
    if sign not in ("^", "~") and len(given) == 3:
        return version == least
    first = next((place for place, number in enumerate(given, 1) if number), len(given))
    fixed = first if sign == "^" else min(len(given), 2)
    return version >= least and version[0][:fixed] == given[:fixed]


def next_minor(version: str) -> str:
    major, minor, *_ = order_of(version)[0]
    return f"{major}.{minor + 1}.0"
