"""A browser's login. Its cookie holds a token, encrypted, so a revocation ends it and no gateway keeps a session."""

import hmac
from base64 import urlsafe_b64encode
from collections.abc import Mapping
from contextlib import suppress

from cryptography.fernet import Fernet, InvalidToken
from starlette.requests import cookie_parser

ROOT, LIFE = "/console", 12 * 3600


class Logins:
    def __init__(self, secret: bytes, collective: str) -> None:
        self._secret, self._box = secret, Fernet(urlsafe_b64encode(hmac.digest(secret, b"cookie", "sha256")))
        self.cookie = f"acc_{collective[:8]}"  # a browser shares cookies among the ports of a host

    def sealed(self, token: str) -> str:
        return self._box.encrypt(token.encode()).decode()

    def with_token(self, headers: dict[str, str]) -> dict[str, str]:
        with suppress(InvalidToken, ValueError):
            return headers | {"authorization": f"Bearer {self._box.decrypt(self._of(headers), LIFE).decode()}"}
        return headers

    def proof(self, principal: str, headers: Mapping[str, str]) -> str:
        """That a form is one of our own pages'."""
        return hmac.new(self._secret, f"form {principal} {self._of(headers)}".encode(), "sha256").hexdigest()

    def _of(self, headers: Mapping[str, str]) -> str:
        return cookie_parser(headers.get("cookie", "")).get(self.cookie, "")
