"""Who sent a request: the bearer of a token, the subject of a JWT, or a trusted proxy's user."""

import asyncio
import hmac
import logging
import ssl
import time
from base64 import b64decode
from collections.abc import Mapping
from contextlib import suppress
from ipaddress import ip_address, ip_network
from pathlib import Path

import aiohttp
import jwt

from acc_ray.client.access import Access
from acc_ray.config.files import MAX_BYTES, read_text
from acc_ray.config.gateway import Gateway, Issuer
from acc_ray.core.access import TOKEN_PREFIX, Caller
from acc_ray.core.display import clock
from acc_ray.core.errors import BadInput, Forbidden, Unauthenticated
from acc_ray.core.values import MAX_NAME_CHARS, JsonObject, parse_json
from acc_ray.governance import secrets

ALGORITHMS = [*(family + bits for family in ("RS", "PS", "ES") for bits in ("256", "384", "512")), "EdDSA"]
LEEWAY, FETCH_TIMEOUT = 60, 5.0
FRESH_FOR, ASK_AGAIN_AFTER, USABLE_FOR = 300.0, 10.0, 72 * 3600.0  # the last for an edge that is offline
_WRONG = "The token is unknown, has expired or was revoked."
log = logging.getLogger(__name__)


def described(caller: Caller) -> JsonObject:
    facts = {"ranks": caller.ranks, "roles": caller.roles, "untrusted": caller.untrusted}
    return {"principal": caller.principal, **facts, "expires": clock(caller.expires_at)}


class Identities:
    def __init__(self, access: Access, settings: Gateway) -> None:
        self._access, self._proxy = access, settings.proxy
        self._issuers = [*map(KeySet, settings.issuers)]
        self._networks = [ip_network(address) for address in settings.proxy.addresses] if settings.proxy else []

    async def of_request(self, headers: Mapping[str, str], address: str) -> Caller:
        if (proxy := self._proxy) and (user := headers.get(proxy.header.lower())) and self._is_proxy(headers, address):
            return self._admitted(f"proxy:{user}")
        scheme, _, token = headers.get("authorization", "").partition(" ")
        if scheme.lower() == "basic":
            with suppress(ValueError):
                return await self.of_token(b64decode(token).decode().partition(":")[2])
        if scheme.lower() != "bearer":
            raise Unauthenticated("Send a token from `acc access token`, as `Authorization: Bearer TOKEN`.")
        return await self.of_token(token.strip())

    async def of_token(self, token: str) -> Caller:
        if token.startswith(TOKEN_PREFIX) and (caller := self._access.bearer(token)):
            return caller
        for keys in self._issuers if token.count(".") == 2 else ():
            if subject := await keys.subject_of(token):
                return self._admitted(f"{keys.issuer.name}:{subject}")
        raise Unauthenticated(_WRONG)

    def _admitted(self, principal: str) -> Caller:
        if (
            len(principal) <= MAX_NAME_CHARS
            and principal.isprintable()
            and (caller := self._access.admitted(principal))
        ):
            return caller
        raise Forbidden(f"{principal!r:.300} is not admitted. An operator can do that with `acc access admit`.")

    def _is_proxy(self, headers: Mapping[str, str], address: str) -> bool:
        assert self._proxy
        if name := self._proxy.secret_env:
            secret = secrets.read(name)
            if not (secret and hmac.compare_digest(headers.get("x-proxy-secret", "").encode(), secret.encode())):
                return False
        with suppress(ValueError):
            return any(ip_address(address.removeprefix("::ffff:")) in network for network in self._networks)
        return False


class KeySet:
    """An issuer's keys. A token never says where they come from."""

    def __init__(self, issuer: Issuer) -> None:
        self.issuer, self._keys = issuer, list[jwt.PyJWK]()
        self._asked = self._got = -float("inf")
        self._loading = asyncio.Lock()

    async def subject_of(self, token: str) -> str | None:
        issuer = self.issuer
        with suppress(jwt.PyJWTError, ValueError, RecursionError):
            header = jwt.get_unverified_header(token)
            for key in await self._named(header.get("kid")):
                with suppress(jwt.PyJWTError, TypeError):
                    checks: JsonObject = {"audience": issuer.audience, "issuer": issuer.issuer, "leeway": LEEWAY}
                    claims = jwt.decode(token, key.key, ALGORITHMS, {"require": ["exp"]}, **checks)
                    if issuer.claim == "email" and claims.get("email_verified") is not True:
                        return None
                    return subject if isinstance(subject := claims.get(issuer.claim), str) else None
        return None

    async def _named(self, id: object) -> list[jwt.PyJWK]:
        def matching() -> list[jwt.PyJWK]:
            return [key for key in self._keys if id in (None, key.key_id) and time.monotonic() < self._got + USABLE_FOR]

        if not matching() or (time.monotonic() > self._got + FRESH_FOR and not self._loading.locked()):
            async with self._loading:
                if time.monotonic() > self._asked + ASK_AGAIN_AFTER:
                    await self._load()
                    self._asked = time.monotonic()
        return matching()

    async def _load(self) -> None:
        try:
            file = self.issuer.jwks_file
            keys = jwt.PyJWKSet.from_dict(parse_json(read_text(Path(file)) if file else await self._fetch())).keys
        except (BadInput, ValueError, AttributeError, OSError, aiohttp.ClientError, jwt.PyJWTError) as error:
            return log.warning("The keys of issuer %s cannot be loaded: %s", self.issuer.name, error)
        self._keys = [key for key in keys if key.public_key_use in (None, "sig", "jwt-svid") and key.key_type != "oct"]
        self._got = time.monotonic()

    async def _fetch(self) -> bytes:
        issuer, body = self.issuer, b""
        headers = {"Authorization": f"Bearer {secrets.read(issuer.token_env)}"} if issuer.token_env else {}
        trust = ssl.create_default_context(cafile=issuer.ca_path)
        async with (
            aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(FETCH_TIMEOUT), raise_for_status=True) as session,
            session.get(issuer.jwks_url or "", headers=headers, ssl=trust, allow_redirects=False) as response,
        ):
            async for piece in response.content.iter_any():
                if len(body := body + piece) > MAX_BYTES:
                    raise ValueError(f"they are over {MAX_BYTES:,} bytes")
        return body
