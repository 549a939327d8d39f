"""The folders for a NATS hub and its leaves: configuration, keys and certificates."""

import datetime
import ipaddress
import json
import os
import re
import secrets
from collections.abc import Sequence
from pathlib import Path
from typing import cast

import nkeys
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from acc_ray.bridge.jetstream import CONSUMER, inbox_of, pull_subject, stream_of, subject
from acc_ray.core.errors import BadInput
from acc_ray.core.peers import SERVER_FILE, SETTINGS_FILE
from acc_ray.core.values import JsonObject
from acc_ray.journal.home import write_private

DOMAIN = "hub"
YEARS = datetime.timedelta(days=3650)
_QUICK_TO_NOTICE = {"ping_interval": "5s", "ping_max": 3}


def write_all(
    into: Path, hub: str, edges: Sequence[str], host: str, port: int, leaf_port: int, edge_port: int
) -> list[Path]:
    """Keys that are there are kept, and so are earlier edges, so it can be run again to add one."""
    if not re.fullmatch(r"[A-Za-z0-9.-]{1,253}|[0-9A-Fa-f]*(:[0-9A-Fa-f]*){2,7}", host):
        raise BadInput(
            f"{host!r:.80} is no host. Give the name or address at which the edges reach the hub, with no port."
        )
    if hub in edges:
        raise BadInput(f"{hub!r} is the hub, and cannot be an edge too.")
    known = [path.parent.name for path in sorted(into.glob("*/leaf.password"))]
    folders = {name: into / name for name in (hub, *known, *edges)}
    for folder in folders.values():
        folder.mkdir(0o700, parents=True, exist_ok=True)
    authority, home = _certify(folders[hub], host), folders.pop(hub)
    where = f"[{host}]" if ":" in host else host
    users: list[JsonObject] = [{"nkey": _nkey(home), "permissions": _of_hub(hub)}]
    for name, folder in folders.items():
        password = _kept(folder / "leaf.password", secrets.token_hex(24).encode()).decode()
        rights = _of_edge(name, hub)
        users.append(
            {"user": name, "password": password, "permissions": rights, "allowed_connection_types": ["LEAFNODE"]}
        )
        remote = {"url": f"tls://{name}:{password}@{where}:{leaf_port}", "tls": {"ca_file": "ca.pem"}}
        leaf = {"leafnodes": {"remotes": [remote], "reconnect": 1}}
        leaf |= {"authorization": {"users": [{"nkey": _nkey(folder), "permissions": rights}]}}
        write_private(folder / "ca.pem", authority)
        _write(folder, name, edge_port, leaf)
    tls = {"cert_file": "server.pem", "key_file": "server.key", "timeout": 10}
    listen = "127.0.0.1" if host in ("localhost", "127.0.0.1") else "[::]" if ":" in host else "0.0.0.0"
    server = {"jetstream": {"store_dir": "store", "domain": DOMAIN}, "authorization": {"users": users}}
    _write(
        home,
        hub,
        port,
        server | {"leafnodes": {"listen": f"{listen}:{leaf_port}", "tls": tls, "advertise": f"{where}:{leaf_port}"}},
    )
    return [home, *folders.values()]


def _of_hub(hub: str) -> JsonObject:
    streams = [f"$JS.{DOMAIN}.API.>", "$JS.API.>", "$JS.ACK.>"]
    return {"publish": {"allow": [subject(hub, "*"), *streams]}, "subscribe": {"allow": [f"{inbox_of(hub)}.>"]}}


def _of_edge(name: str, hub: str) -> JsonObject:
    """It can write to the hub under its own name, and take from its own stream. The server sees both spellings."""
    taking = [pull_subject(name, DOMAIN), pull_subject(name, None), f"$JS.ACK.{stream_of(name)}.{CONSUMER}.>"]
    return {"publish": {"allow": [subject(name, hub), *taking]}, "subscribe": {"allow": [f"{inbox_of(name)}.>"]}}


def _write(folder: Path, name: str, port: int, server: JsonObject) -> None:
    """Clients connect on loopback, so only the link between the servers needs TLS."""
    common = {"server_name": name, "listen": f"127.0.0.1:{port}"} | _QUICK_TO_NOTICE
    write_private(folder / SERVER_FILE, json.dumps(common | server, indent=2).encode())
    client = {"url": f"nats://127.0.0.1:{port}", "seed_path": "user.nk", "domain": DOMAIN}
    write_private(folder / SETTINGS_FILE, json.dumps(client, indent=2).encode())


def _nkey(folder: Path) -> str:
    seed = _kept(folder / "user.nk", nkeys.encode_seed(os.urandom(32), nkeys.PREFIX_BYTE_USER))
    return str(nkeys.from_seed(seed).public_key.decode())


def _kept(path: Path, new: bytes) -> bytes:
    if not path.exists():
        write_private(path, new)
    return path.read_bytes()


def _certify(folder: Path, host: str) -> bytes:
    """Writes the hub's certificate, and returns that of the authority which signed it."""
    pem, now = serialization.Encoding.PEM, datetime.datetime.now(datetime.UTC)

    def key_in(name: str) -> ec.EllipticCurvePrivateKey:
        new = ec.generate_private_key(ec.SECP256R1())
        stored = _kept(
            folder / name, new.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
        )
        return cast(ec.EllipticCurvePrivateKey, serialization.load_pem_private_key(stored, None))

    def signed(name: str, key: ec.EllipticCurvePrivateKey, extension: x509.ExtensionType) -> bytes:
        issuer, subject = (
            x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, n)]) for n in ("acc-ray bridge", name)
        )
        # From long ago, since an edge may boot with no idea of the date.
        times = datetime.datetime(1970, 1, 1), now + YEARS
        blank = x509.CertificateBuilder(issuer, subject, key.public_key(), x509.random_serial_number(), *times)
        return blank.add_extension(extension, critical=True).sign(key_in("ca.key"), hashes.SHA256()).public_bytes(pem)

    try:
        address: x509.GeneralName = x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        address = x509.DNSName(host)
    write_private(folder / "server.pem", signed("hub", key_in("server.key"), x509.SubjectAlternativeName([address])))
    return _kept(folder / "ca.pem", signed("acc-ray bridge", key_in("ca.key"), x509.BasicConstraints(True, 0)))
