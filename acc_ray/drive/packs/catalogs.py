"""Finding packs in catalogs, and publishing to one that is a folder."""

import json
import re
import ssl
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from hashlib import sha256
from http.client import HTTPException
from pathlib import Path
from urllib import request
from urllib.parse import urljoin

from acc_ray.core.catalogs import Catalog
from acc_ray.core.errors import AccError, BadInput
from acc_ray.core.roles import PACK_NAME
from acc_ray.core.values import parse_json
from acc_ray.drive.bundle import write_folder
from acc_ray.drive.packs.pack import MAX_BYTES, Pack, read_limited
from acc_ray.drive.packs.signing import verified
from acc_ray.drive.versions import EXACT, order_of

INDEX, TIMEOUT = "index.json", 30


@dataclass(frozen=True)
class Listing:
    catalog: Catalog
    name: str
    version: str
    sha256: str
    where: str
    signature: str

    def fetch(self) -> Pack:
        """Nothing of it is unpacked before its signature holds."""
        try:
            if (digest := sha256(archive := _get(self.catalog, self.where)).hexdigest()) != (self.sha256 or digest):
                raise BadInput("Its hash is not the one that the catalog lists.")
            signature = _get(self.catalog, self.signature) if self.signature else b""
            pack = Pack.open(archive, verified(archive, signature, self.catalog.required_signer))
            if str(pack) != f"{self.name}@{self.version}":
                raise BadInput(f"It is really {pack}.")
        except BadInput as error:
            raise BadInput(f"{self.name}@{self.version} of the catalog {self.catalog.id} is refused. {error}") from None
        return pack


class Shop:
    def __init__(self, catalogs: Sequence[Catalog]) -> None:
        self.catalogs, self._listed = catalogs, dict[str, list[Listing]]()

    def listings(self, catalog: Catalog) -> list[Listing]:
        if catalog.id not in self._listed:
            found = _in_folder(catalog) if catalog.mode == "file" else _in_index(catalog)
            self._listed[catalog.id] = sorted(found, key=lambda each: order_of(each.version), reverse=True)
        return self._listed[catalog.id]

    def versions_of(self, name: str) -> list[Listing]:
        """Newest first, from the first catalog that has the name, so that a lesser one cannot outbid it."""
        found = ([each for each in self.listings(catalog) if each.name == name] for catalog in self.catalogs)
        return next(filter(None, found), [])


def signature_beside(path: Path) -> str:
    return next((name for name in (f"{path}.bundle", f"{path}.sig") if Path(name).is_file()), "")


def publish(pack: Pack, signature: bytes, catalog: Catalog) -> Path:
    """It also writes the index, so that a web server can make the folder a catalog of the other kind."""
    if not (catalog.mode == "file" and catalog.path):
        raise BadInput(f"{catalog.id} is read over HTTPS. Publish to a catalog of mode file, and serve that folder.")
    verified(pack.archive, signature, catalog.required_signer)
    root, name = Path(catalog.path), f"{pack.manifest.name[1:].partition('/')[0]}/{pack.file_name}"
    if (root / name).exists() and read_limited(root / name) != pack.archive:
        raise BadInput(f"{pack} is in {catalog.id} with other content. Give this one a new version.")
    ending = "bundle" if signature.lstrip().startswith(b"{") else "sig"
    write_folder(
        root, {f"{name}.{ending}": signature, f"{name}.sha256": f"{pack.sha256}\n".encode(), name: pack.archive}
    )
    rows = [
        {"name": each.name, "version": each.version, "tarball_sha256": each.sha256}
        | {"tarball_url": each.where.removeprefix(f"{root}/"), "signature_url": each.signature.removeprefix(f"{root}/")}
        for each in _in_folder(catalog)
    ]
    write_folder(root, {INDEX: json.dumps({"schema_version": 1, "packages": rows}, indent=2).encode()})
    return root / name


def _in_folder(catalog: Catalog) -> Iterator[Listing]:
    for path in sorted(Path(catalog.path or "").glob("*/*.accpkg")):
        if found := re.fullmatch(f"({PACK_NAME}?)-({EXACT})", f"@{path.parent.name.lstrip('@')}/{path.stem}"):
            sums = read_limited(sidecar).split() if (sidecar := Path(f"{path}.sha256")).is_file() else []
            digest = sums[0].decode(errors="replace").lower() if sums else ""
            yield Listing(catalog, found[1], found[2], digest, str(path), signature_beside(path))


def _in_index(catalog: Catalog) -> Iterator[Listing]:
    index = f"{(catalog.url or '').removesuffix(INDEX).rstrip('/')}/{INDEX}"
    try:
        for row in parse_json(_get(catalog, index))["packages"]:
            if re.fullmatch(PACK_NAME, row["name"]) and re.fullmatch(EXACT, row["version"]):
                signature = row.get("bundle_url") or row.get("signature_url")
                urls = urljoin(index, row["tarball_url"]), urljoin(index, signature) if signature else ""
                yield Listing(catalog, row["name"], row["version"], row["tarball_sha256"], *urls)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise BadInput(f"{index} is no index of packs ({error!r:.100}).") from None


def _get(catalog: Catalog, where: str) -> bytes:
    if catalog.mode == "file":
        return read_limited(Path(where))
    try:
        opener = request.OpenerDirector()  # with no handler for any other scheme, after a redirect too
        https = request.HTTPSHandler(context=ssl.create_default_context(cafile=catalog.ca_path))
        others = (request.ProxyHandler, request.UnknownHandler, request.HTTPRedirectHandler)
        for handler in (
            https,
            *(kind() for kind in (*others, request.HTTPErrorProcessor, request.HTTPDefaultErrorHandler)),
        ):
            opener.add_handler(handler)
        with opener.open(where, timeout=TIMEOUT) as response:
            content: bytes = response.read(MAX_BYTES + 1)
    except (OSError, HTTPException, ValueError) as error:
        raise AccError(f"The catalog {catalog.id} cannot be read at {where:.200}: {error!s:.200}") from None
    if len(content) > MAX_BYTES:
        raise BadInput(f"{where:.200} is over the limit of {MAX_BYTES:,} bytes.")
    return content
