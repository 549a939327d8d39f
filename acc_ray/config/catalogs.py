"""`catalogs.yaml`, in the project, the user's home and the system."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from acc_ray.config.files import read_mapping, read_text
from acc_ray.core.catalogs import Catalog
from acc_ray.core.errors import BadInput
from acc_ray.core.spec import Spec

FOLDER, NAME = ".acc", "catalogs.yaml"


class _File(Spec):
    catalogs: Sequence[Catalog] = ()


def catalogs_for(project: Path) -> list[Catalog]:
    """In the order in which they are asked."""
    found: dict[str, Catalog] = {}
    for folder in (project / FOLDER, Path("~").expanduser() / FOLDER, Path("/etc/acc")):
        for catalog in catalogs_in(folder / NAME) if (folder / NAME).is_file() else ():
            found.setdefault(catalog.id, catalog)
    return [*found.values()]


def catalogs_in(path: Path) -> Iterator[Catalog]:
    """Paths start beside the `.acc` folder, or else beside the file."""
    base, written = path.parent.parent if path.parent.name == FOLDER else path.parent, read_mapping(path)
    try:
        listed = _File(**written).catalogs
    except BadInput as error:
        raise BadInput(f"{path}: {error}") from None
    for catalog in sorted(listed, key=lambda each: -each.priority):
        signer = catalog.required_signer
        key = read_text(base / Path(signer.key_path).expanduser()) if signer.key_path else signer.key
        paths = {name: getattr(catalog, name) for name in ("path", "ca_path")}
        placed = {name: str((base / Path(each).expanduser()).absolute()) for name, each in paths.items() if each}
        if key and "PRIVATE" in key:
            raise BadInput(f"{path}: the key of {catalog.id} is a private one. Name its .pub file.")
        yield catalog.but(required_signer=signer.but(key=key), **placed)
