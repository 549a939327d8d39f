"""`pkg`."""

from pathlib import Path
from typing import Annotated

import typer

from acc_ray.cli.output import AsJson, note, say, say_json, say_rows, show
from acc_ray.cli.outside import journal_handle
from acc_ray.core.errors import AccError, BadInput, NotFound, suggest

PackFile = Annotated[Path, typer.Argument(metavar="PACK", help="An .accpkg file.")]
PublicKey = Annotated[
    Path | None, typer.Option("--key", help="The signer's public key. By default, any catalog's signer.")
]
_MANIFEST = """schema_version: 1
name: "{name}"
version: 0.1.0
description: ""
depends_on: []
roles:
  - {{name: {role}, path: roles/{role}/role.yaml}}
"""


def init(
    name: Annotated[str, typer.Argument(help="@scope/name")], folder: Annotated[Path | None, typer.Argument()] = None
) -> None:
    """Write the source of a pack with one role."""
    from acc_ray.drive.bundle import write_folder
    from acc_ray.drive.packs.pack import MANIFEST, wish_in

    name = wish_in(name).name
    role = name.partition("/")[2]
    folder, role = folder or Path(role), f"{'r' * role[0].isdigit()}{role}"[:63]
    files = {
        MANIFEST: _MANIFEST.format(name=name, role=role),
        f"roles/{role}/role.yaml": "role_definition:\n  purpose: Say what this role is for.\n",
    }
    if taken := [folder / each for each in files if (folder / each).exists()]:
        raise BadInput(f"{taken[0]} exists, and is left as it is. Name another folder.")
    write_folder(folder, {path: text.encode() for path, text in files.items()})
    say(f"Wrote {folder}. Edit its role, then run `acc pkg build {folder}`.")


def build(folder: Path, output: Annotated[Path | None, typer.Option("--output", "-o")] = None) -> None:
    """Make an .accpkg, and print its path. The same source gives the same bytes."""
    from acc_ray.core.catalogs import Supply
    from acc_ray.drive.bundle import write_folder
    from acc_ray.drive.packs.pack import Pack
    from acc_ray.drive.packs.roles import Offering

    pack = Pack.build(folder)
    offering = Offering({pack.manifest.name: pack}, Supply(str(folder)))
    for role in pack.manifest.roles:
        offering.behaviour(pack, role.name)
    path = output / pack.file_name if output and output.is_dir() else output or Path(pack.file_name)
    write_folder(path.parent, {path.name: pack.archive})
    for line in offering.notes:
        note(line)
    say(str(path))


def keygen(path: Annotated[Path, typer.Argument(help="Gets the private key.")]) -> None:
    """Make an Ed25519 key, and print the path of its public half."""
    from acc_ray.drive.packs.signing import new_key

    say(str(new_key(path)))


def sign(path: PackFile, key: Annotated[Path, typer.Option(help="From `acc pkg keygen`, or from cosign.")]) -> None:
    """Write PACK.sig."""
    from acc_ray.client.packs import opened
    from acc_ray.drive.bundle import write_folder
    from acc_ray.drive.packs import signing
    from acc_ray.drive.packs.pack import read_limited

    write_folder(path.parent, {f"{path.name}.sig": signing.sign(opened(path, read_limited(path)).archive, key)})
    say(f"{path}.sig")


def verify(path: PackFile, key: PublicKey = None) -> None:
    """Check a pack's signature and content."""
    from acc_ray.client.packs import signed_pack
    from acc_ray.config.project import Project

    pack = signed_pack(path, key, Project.load().supply())
    say(f"{pack} is whole, and signed by {pack.signer}.")


def inspect(path: PackFile, as_json: AsJson = False) -> None:
    """Show a pack's manifest and files, without checking its signature."""
    from acc_ray.client.packs import opened
    from acc_ray.core.display import Table
    from acc_ray.drive.packs.pack import read_limited

    pack = opened(path, read_limited(path))
    facts, sizes = (
        pack.manifest.model_dump() | {"sha256": pack.sha256},
        {name: len(each) for name, each in pack.files.items()},
    )
    if as_json:
        return say_json(facts | {"files": sizes})
    return show([Table.of(str(pack), facts, whole=True), Table("Files", ("path", "bytes"), [*sizes.items()])])


def install(
    name: Annotated[str, typer.Argument(help="@scope/name, @scope/name@RANGE or a file.")],
    key: PublicKey = None,
    allow_unsigned: Annotated[
        bool, typer.Option("--allow-unsigned", help="Put an unsigned file in quarantine.")
    ] = False,
) -> None:
    """Install a pack, with those that it needs. Its roles take work at once."""
    from acc_ray.client.packs import is_file, signed_pack
    from acc_ray.config.project import Project
    from acc_ray.models.embedded.files import prepare

    supply = Project.load().supply()
    if is_file(name) and not allow_unsigned:
        signed_pack(Path(name), key, supply)  # before a collective is founded for it
    done = journal_handle().packs.install(name, key=key, allow_unsigned=allow_unsigned, supply=supply)
    for model in (model for model in supply.models if model.backend == "embedded" and done.roles):
        prepare(model.model)
    for line in done.notes:
        note(line)
    if done.quarantined:
        return say(f"It is in quarantine. See `acc quarantine show {done.quarantined}`.")
    return say(
        f"Installed {', '.join(done.packs)}. Roles: {', '.join(done.roles) or 'none'}."
        if done.packs
        else "It is installed already."
    )


def list_packs(as_json: AsJson = False) -> None:
    """List the installed packs."""
    say_rows("Packs", journal_handle().packs.list(), as_json, "No pack is installed.")


def search(words: Annotated[str, typer.Argument(help="Part of a name.")] = "", as_json: AsJson = False) -> None:
    """List the catalogs' packs, the newest version first."""
    from acc_ray.config.project import Project
    from acc_ray.drive.packs.catalogs import Shop

    shop, rows = Shop(Project.load().supply().catalogs), list[dict[str, str]]()
    for catalog in shop.catalogs:
        try:
            found = sorted(
                (each for each in shop.listings(catalog) if words.lower() in each.name), key=lambda each: each.name
            )
        except AccError as error:
            note(str(error))
        else:
            rows += [
                {"name": each.name, "version": each.version, "catalog": catalog.id, "tier": catalog.tier}
                for each in found
            ]
    say_rows(
        "Packs", rows, as_json, "None is found." if shop.catalogs else "There is no catalog in .acc/catalogs.yaml."
    )


def publish(path: PackFile, catalog: Annotated[str, typer.Option(help="The id of a catalog of mode file.")]) -> None:
    """Put a signed pack into a catalog."""
    from acc_ray.client.packs import opened
    from acc_ray.config.project import Project
    from acc_ray.drive.packs import catalogs
    from acc_ray.drive.packs.pack import read_limited

    known, beside = {each.id: each for each in Project.load().supply().catalogs}, catalogs.signature_beside(path)
    if catalog not in known:
        raise NotFound(f"There is no catalog {catalog!r} in .acc/catalogs.yaml. {suggest(catalog, known)}")
    signature = read_limited(Path(beside)) if beside else b""
    say(str(catalogs.publish(opened(path, read_limited(path)), signature, known[catalog])))
