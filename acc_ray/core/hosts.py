"""Where a network call goes, and whether a role's `destinations` list that place."""

from collections.abc import Iterable
from contextlib import suppress
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network
from typing import NamedTuple
from urllib.parse import urlsplit

from acc_ray.core.errors import BadInput

Address = IPv4Address | IPv6Address

# Any other scheme might be read as a host.
_PORTS = {"": None, "http": 80, "https": 443, "ws": 80, "wss": 443, "ftp": 21, "sftp": 22, "ssh": 22}
_HOLDING_IPV4 = [ip_network(prefix) for prefix in ("::ffff:0:0/96", "64:ff9b::/96")]


class Place(NamedTuple):
    host: str = ""  # empty, which no role lists, if two parsers might read it differently
    port: int | None = None


def place_of(text: object) -> Place:
    """Of a URL, a host or a mail address."""
    if not isinstance(text, str) or not text.isprintable():
        return Place()
    try:
        url = urlsplit(text if "://" in text else f"//{text}")
        port = url.port
    except ValueError:
        return Place()
    is_mail = "://" not in text and "@" in text
    where = text if is_mail else url.netloc
    unclear = where.count("@") > 1 or any(mark in where for mark in ("\\ ,;/?#" if is_mail else "\\ ,;"))
    if unclear or url.scheme not in _PORTS:
        return Place()
    return Place(url.hostname or "", _PORTS[url.scheme] if port is None else port)


def is_listed(place: Place, destinations: Iterable[str]) -> bool:
    entries, host = map(_entry, destinations), _in_ascii(place.host)
    return any(port in (None, place.port) and _covers(pattern, host) for pattern, port in entries)


def may_connect(host: str, address: str, port: int, destinations: Iterable[str]) -> bool:
    """A private address must itself be listed, since whoever owns a listed name can point it anywhere."""
    found = _address(address)
    if found is None:
        return False
    named_local = host == "localhost" and found.is_loopback and is_listed(Place(host, port), destinations)
    return is_public(found) or named_local or is_listed(Place(str(found), port), destinations)


def is_public(address: Address) -> bool:
    if isinstance(address, IPv6Address):
        if any(address in network for network in _HOLDING_IPV4):
            return is_public(IPv4Address(address.packed[-4:]))
        if address.sixtofour or address.is_site_local:
            return False
    return address.is_global and not address.is_multicast and not address.is_reserved


def check_destination(entry: str) -> None:
    pattern, _ = _entry(entry)
    if not (_network(pattern) or (pattern and place_of(name := pattern.removeprefix("*.")).host == name != "*")):
        raise BadInput(
            f"{entry!r} in destinations can match nothing. Write example.org, *.example.org, example.org:8443 or "
            "10.0.0.0/8."
        )


def check_server_url(url: str, advice: str, instead: str) -> None:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not place_of(url).host:
        raise ValueError(advice)
    if parts.username or parts.password or parts.query:
        raise ValueError(f"the URL is journaled, so it cannot hold credentials or a query. Use {instead}.")


def _entry(entry: str) -> tuple[str, int | None]:
    host, _, port = entry.lower().rpartition(":")
    if port.isdecimal() and host and (":" not in host or host.endswith("]")):
        return _in_ascii(host.strip("[]")), int(port)
    return _in_ascii(entry.lower().strip("[]")), None


def _in_ascii(host: str) -> str:
    """Only where no letter is lost: the standards disagree on whether straße.de is strasse.de."""
    with suppress(UnicodeError):
        if not host.isascii() and (encoded := host.encode("idna")).decode("idna") == host:
            return encoded.decode()
    return host


def _covers(pattern: str, host: str) -> bool:
    if pattern.startswith("*."):
        return _address(host) is None and host.endswith(pattern[1:])
    if network := _network(pattern):
        return (address := _address(host)) is not None and address in network
    return bool(host) and host == pattern


def _address(host: str) -> Address | None:
    try:
        return ip_address(host)
    except ValueError:
        return None


def _network(pattern: str) -> IPv4Network | IPv6Network | None:
    try:
        return ip_network(pattern, strict=False)
    except ValueError:
        return None
