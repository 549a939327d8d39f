"""A pack: its manifest, and building and opening one."""

import re
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import Annotated, Literal, Self

import yaml
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError, model_validator

from acc_ray.core.errors import BadInput, suggest
from acc_ray.core.roles import PACK_NAME
from acc_ray.core.spec import explain
from acc_ray.drive import bundle
from acc_ray.drive.bundle import Files
from acc_ray.drive.versions import EXACT, checked_range
from acc_ray.tools.builtin.catalog import BUILTINS

MANIFEST, MAX_BYTES = "accpkg.yaml", 32 * 2**20
_BESIDE = (".accpkg", ".accpkg.sig", ".accpkg.sha256", ".accpkg.bundle", ".pyc")  # what a build leaves in its folder
Name = Annotated[str, Field(pattern=f"^{PACK_NAME}$")]


class _Part(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True)


class Dependency(_Part):
    name: Name
    version: Annotated[str, AfterValidator(checked_range)]


class RoleRef(_Part):
    name: str
    path: str


class FolderRef(_Part):
    name: str
    tier: Literal["bundle_in_role", "own_pack"] = "bundle_in_role"
    path: str


class Pinned(_Part):
    name: str
    version: str
    sha256: str


class Manifest(_Part):
    """Keys that it does not know are left alone, since the content's hash covers whatever they describe."""

    schema_version: Literal[1, 2] = 1
    name: Name
    version: Annotated[str, Field(pattern=f"^{EXACT}$")]
    description: str = ""
    depends_on: list[Dependency] = []
    roles: list[RoleRef] = []
    skills: list[FolderRef] = []
    mcps: list[FolderRef] = []
    signed_dep_closure: list[Pinned] = []
    content_sha256: str = ""

    @model_validator(mode="after")
    def _check(self) -> Self:
        for key in ("depends_on", "roles", "skills", "mcps"):
            if len(names := [each.name for each in getattr(self, key)]) > len({*names}):
                raise ValueError(f"{key} has one name twice. Keep one.")
        for skill in self.skills:
            if skill.name in BUILTINS:
                raise ValueError(f"the skill name {skill.name} is that of a built-in tool. Rename it.")
        return self


@dataclass(frozen=True)
class Pack:
    archive: bytes
    manifest: Manifest
    files: Files
    signer: str = ""  # once that is checked

    @classmethod
    def open(cls, archive: bytes, signer: str = "") -> "Pack":
        if MANIFEST not in (files := bundle.unpack(archive, MAX_BYTES)):
            raise BadInput(f"It has no {MANIFEST}, and so is no pack.")
        manifest = _manifest(files)
        if manifest.content_sha256 not in (bundle.tree_hash(files, [MANIFEST], by_line) for by_line in (False, True)):
            raise BadInput("Its files are not those that its manifest's hash names: it was changed after its build.")
        for role in manifest.roles:
            if role.path.removeprefix("./") not in files:
                raise BadInput(f"Its manifest names {role.path!r:.100}, which it does not hold.")
        return cls(archive, manifest, files, signer)

    @classmethod
    def build(cls, folder: Path) -> "Pack":
        if not (folder / MANIFEST).is_file():
            raise BadInput(f"There is no {folder / MANIFEST}. `acc pkg init` writes one.")
        files = bundle.read_folder(folder, MAX_BYTES, _BESIDE)
        for name, content in files.items():
            if Path(name).name.startswith(".env") or re.search(rb"-----BEGIN [A-Z ]*PRIVATE KEY-----", content):
                raise BadInput(f"{folder / name} holds a key or secrets, and would be published. Move it out.")
        given, known = bundle.mapping_in(files, MANIFEST), [*Manifest.model_fields, "bundles"]
        for key in given.keys() - {*known}:
            raise BadInput(f"{MANIFEST} has the unknown key {key!r}. {suggest(str(key), known)}")
        stamped = _manifest(files).model_dump() | {"content_sha256": bundle.tree_hash(files, [MANIFEST])}
        stamped |= {"bundles": given["bundles"]} if given.get("bundles") else {}
        files[MANIFEST] = yaml.safe_dump(stamped, sort_keys=False, width=999).encode()
        return cls.open(bundle.pack(files, first=MANIFEST))

    def __str__(self) -> str:
        return f"{self.manifest.name}@{self.manifest.version}"

    @property
    def sha256(self) -> str:
        return sha256(self.archive).hexdigest()

    @property
    def file_name(self) -> str:
        return f"{self.manifest.name.partition('/')[2]}-{self.manifest.version}.accpkg"

    def below(self, folder: str) -> Files:
        prefix = f"{folder.removeprefix('./').rstrip('/')}/"
        return {name.removeprefix(prefix): content for name, content in self.files.items() if name.startswith(prefix)}


def wish_in(text: str) -> Dependency:
    """Of `@scope/name` or `@scope/name@range`."""
    if not (found := re.fullmatch(f"({PACK_NAME})(?:@(.*))?", text.strip())):
        raise BadInput(f"{text!r:.80} names no pack. Write it like @scope/name or @scope/name@^1.2.")
    return Dependency(name=found[1], version=checked_range(found[2] or ""))


def read_limited(path: Path, most: int = MAX_BYTES) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(most + 1)
    except OSError as error:
        raise BadInput(f"{path} cannot be read: {error.strerror}.") from None
    if len(content) > most:
        raise BadInput(f"{path} is over the limit of {most:,} bytes.")
    return content


def _manifest(files: Files) -> Manifest:
    try:
        return Manifest.model_validate({k: v for k, v in bundle.mapping_in(files, MANIFEST).items() if v is not None})
    except ValidationError as error:
        raise BadInput(f"{MANIFEST}: {explain(error)}") from None
