"""Telling a credential that nobody named by its variable's name and its value."""

import re

SHORTEST_GUESSED = 16
_SURELY = re.compile(
    r"(?:(?:API|ACCESS|SECRET|PRIVATE)_?KEY|TOKEN|SECRET|PASSWORD|PASSWD|_PASS|_PWD|CREDENTIALS?)(?:_FILE)?$",
    re.IGNORECASE,
)
_PERHAPS = re.compile(r"(?:^|_)KEY$", re.IGNORECASE)  # PARTITION_KEY and S3_KEY are none
_RANDOM = re.compile(r"(?=[A-Za-z]{0,15}\d)(?=\d{0,15}[A-Za-z])[A-Za-z0-9]{16}")
_LOGIN = re.compile(r"://([^/\s:@]*:[^/\s]+)@")


def credential_in(name: str, value: str) -> str | None:
    """The part of a variable's value that is secret, if any."""
    if login := _LOGIN.search(value):
        return login[1]
    return value if _SURELY.search(name) or (_PERHAPS.search(name) and _RANDOM.search(value)) else None
