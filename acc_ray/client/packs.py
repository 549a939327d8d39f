"""Installing packs into a collective."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from acc_ray.client.channel import Channel, operator_name
from acc_ray.config.files import read_text
from acc_ray.config.project import StrPath
from acc_ray.core.catalogs import Signer, Supply
from acc_ray.core.errors import BadInput
from acc_ray.drive import quarantine
from acc_ray.drive.packs.catalogs import signature_beside
from acc_ray.drive.packs.pack import Pack, read_limited, wish_in
from acc_ray.drive.packs.signing import verified
from acc_ray.governance.proposals import INSTALL, propose
from acc_ray.runtime.installing import Installation


@dataclass(frozen=True)
class PackInfo:
    name: str
    version: str
    roles: list[str]
    signer: str
    by: str


@dataclass
class Installed:
    packs: list[str] = field(default_factory=list)
    roles: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    quarantined: str = ""  # the id of its entry


def is_file(name: StrPath) -> bool:
    return not str(name).startswith("@")


def signed_pack(path: Path, key: StrPath | None, supply: Supply) -> Pack:
    """Signed with that key, or else by a signer that some catalog requires."""
    archive, beside = read_limited(path), signature_beside(path)
    signers = [Signer(key=read_text(Path(key)))] if key else [each.required_signer for each in supply.catalogs]
    problem = "No key is given, and no catalog names a signer." if beside else f"There is no {path}.sig."
    for signer in signers if beside else ():
        try:
            signer_name = verified(archive, read_limited(Path(beside)), signer)
        except BadInput as error:
            problem = str(error)
        else:
            return opened(path, archive, signer_name)
    raise BadInput(f"{path} is refused. {problem}")


def opened(path: Path, archive: bytes, signer: str = "") -> Pack:
    try:
        return Pack.open(archive, signer)
    except BadInput as error:
        raise BadInput(f"{path} is refused. {error}") from None


class Packs:
    """`team.packs`."""

    def __init__(self, channel: Channel) -> None:
        self._channel, self._journal = channel, channel.journal

    def install(
        self,
        name: StrPath,
        *,
        key: StrPath | None = None,
        allow_unsigned: bool = False,
        supply: Supply | None = None,
        by: str | None = None,
    ) -> Installed:
        """`@scope/name@range` from the catalogs, or a file. With all that it needs, or not at all."""
        supply, who = supply or self._channel.control().supply or Supply(str(Path.cwd())), operator_name(by)
        if not is_file(name):
            found = Installation(self._journal, supply, [wish_in(str(name))], upgrade=True)
        elif allow_unsigned and not signature_beside(Path(name)):
            return self._quarantine(opened(Path(name), read_limited(Path(name))), supply)
        else:
            found = Installation(self._journal, supply, (), [signed_pack(Path(name), key, supply)])
        found.sign(self._journal, who)
        self._channel.forget_roles()
        return Installed([*map(str, found.packs)], [role.name for role in found.roles], found.notes)

    def list(self) -> Sequence[PackInfo]:
        control = self._channel.control()
        roles = [role for role in map(control.role, control.roles) if not role.awaited]
        return [
            PackInfo(name, each.version, [role.name for role in roles if role.pack == name], each.signer, each.by)
            for name, each in control.packs.items()
        ]

    def _quarantine(self, pack: Pack, supply: Supply) -> Installed:
        found = Installation(self._journal, supply, (), [pack])
        roles = found.deployment(self._journal.home.path, "").roles
        says = "\n".join(
            f"{r['name']} [{', '.join(t['name'] for t in r['tools'])}]: {r['purpose']} {r['instructions']}"
            for r in roles
        )
        args = {"name": str(pack), "source": quarantine.FILE, "hash": f"sha256:{pack.manifest.content_sha256}"}
        more = {"advice": says, "bundle": pack.sha256, "problems": {}, "supply": supply.model_dump(mode="json")}
        summary = (
            f"The pack {pack} is unsigned, and would add the roles {', '.join(r['name'] for r in roles) or 'none'}."
        )
        id = propose(self._journal, INSTALL, args | more, summary, pack.sha256, [pack.archive])
        if answer := self._journal.decision(id).answer:
            raise BadInput(f"That file was in quarantine before, as {id}, and was {answer}.")
        return Installed(notes=found.notes, quarantined=id)
