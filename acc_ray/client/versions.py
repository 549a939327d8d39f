"""The versions of a role: their history, and new ones from files, from a signed update or from the past."""

import difflib
import io
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec
from ruamel.yaml import YAML

from acc_ray.client.channel import Channel, operator_name
from acc_ray.client.setup import Wishes, make_setup
from acc_ray.config.files import read_mapping
from acc_ray.config.project import Project
from acc_ray.config.role_files import role_paths
from acc_ray.core import events as ev
from acc_ray.core.control import Control
from acc_ray.core.display import clock
from acc_ray.core.errors import BadInput, NotFound, Refused, suggest
from acc_ray.core.keys import ARBITER, is_signed
from acc_ray.core.peers import BRIDGE
from acc_ray.core.roles import PinnedRole, bundle_in
from acc_ray.core.values import JsonObject, as_text
from acc_ray.governance import secrets
from acc_ray.governance.changes import change
from acc_ray.journal.chain import artifact_digest
from acc_ray.journal.journal import Journal
from acc_ray.runtime.deployment import Deployment
from acc_ray.runtime.holder import holder_of
from acc_ray.tools.code import PortableCode, is_on_disk


@dataclass(frozen=True)
class Version:
    version: int
    event: int
    signed: str
    by: str
    changed: list[str]


class Update(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    collective: str  # its UUID
    role: ev.RoleSigned
    artifacts: list[bytes] = []


def signed_versions(journal: Journal, name: str) -> list[tuple[ev.Record, ev.RoleSigned]]:
    journal.control().declared_role(name)
    records = journal.records(kinds=["role.signed"])
    return [(each, each.body) for each in records if isinstance(each.body, ev.RoleSigned) and each.body.name == name]


def history(journal: Journal, name: str) -> list[Version]:
    found, before = [], None
    for record, signed in signed_versions(journal, name):
        now = _whole(signed)
        changed = [key for key in now if before and now[key] != before[key]]
        by = signed.by or (f"approval {signed.decision}" if signed.decision else "a start")
        found.append(Version(signed.version, record.seq, clock(record.at), by, changed))
        before = now
    return found


def version_of(journal: Journal, name: str, version: int | None) -> ev.RoleSigned:
    versions = {signed.version: signed for _, signed in signed_versions(journal, name)}
    if version is not None and version not in versions:
        raise NotFound(f"Role {name!r} has the versions 1 to {max(versions)}, and no {version}.")
    return versions[version or max(versions)]


def as_yaml(definition: JsonObject) -> str:
    """Without what is at its default."""
    YAML().dump(PinnedRole(**definition).model_dump(mode="json", exclude_defaults=True), text := io.StringIO())
    return text.getvalue()


def diff(old: JsonObject, new: JsonObject, labels: tuple[str, str]) -> str:
    return "".join(difflib.unified_diff(as_yaml(old).splitlines(True), as_yaml(new).splitlines(True), *labels))


def from_files(journal: Journal, names: Sequence[str], by: str | None = None) -> Deployment:
    """These roles, or else all of the project's. It leaves the collective's settings as they are."""
    project, control, holder = Project.load(), journal.control(), holder_of(journal)
    for name, path in role_paths(project.folder / "roles").items():
        if name in (names or control.roles) and not read_mapping(path):  # as an editor leaves it for a moment
            raise BadInput(
                f"{path} is empty, and would take away all of the role's tools and rules. Nothing was changed."
            )
    roles = [project.role(name) for name in names or project.role_names()]
    roles = [project.completed(role) for role in (*roles, *project.named_by(roles, control.roles))]
    was_bundled = any(bundle_in(signed.import_roots) for signed in control.roles.values())
    wishes = Wishes(
        False, None, False, is_shared=holder.kind == "shared" if holder else was_bundled, supply=project.supply()
    )
    setup = make_setup(control.name, journal.home, roles, project.model(), PortableCode(), wishes, project)
    return replace(setup.deployment, settings=None, policy=None, by=operator_name(by))


def sign_update(journal: Journal, name: str, by: str | None) -> bytes:
    """The role from the files as its next version, to be infused later or elsewhere."""
    deployment, control = from_files(journal, [name]), journal.control()
    if any(code.artifact for code in PinnedRole(**deployment.roles[0]).code):
        raise BadInput(f"Role {name!r} has pickled code, which never leaves the journal. Move it to a module.")
    signed = control.sign_role(journal.key(ARBITER), deployment.roles[0], deployment.import_roots.get(name, ()))
    update = Update(control.uuid, msgspec.structs.replace(signed, by=operator_name(by)), deployment.artifacts)
    return msgspec.json.format(msgspec.json.encode(update))


def from_update(journal: Journal, path: Path, by: str | None) -> Deployment:
    try:
        update = msgspec.json.decode(path.read_text(encoding="utf-8-sig"), type=Update)
    except (OSError, ValueError, RecursionError) as error:
        raise BadInput(f"{path} is no signed update ({error}). Make one with `acc role sign`.") from None
    control, signed = journal.control(), update.role
    current = control.version_of(signed.name)
    if update.collective != control.uuid:
        raise Refused(f"That update was signed for another collective than {control.name!r}.")
    if not is_signed(control.keys[ARBITER], control.role_message(signed), signed.signature):
        raise Refused("That update does not bear the arbiter's present signature: it was altered, or the key rotated.")
    if signed.version != current + 1:
        raise Refused(
            f"That update is version {signed.version} of {signed.name!r}, which is at {current}. Sign a new one."
        )
    bundle = [each for each in update.artifacts if artifact_digest(each) == bundle_in(signed.import_roots)]
    if bundle_in(signed.import_roots) and not bundle:
        raise Refused("That update lacks the code that it was signed with.")
    roots = {signed.name: signed.import_roots}
    return Deployment([signed.definition], roots, bundle, None, by=operator_name(by), version=signed.version)


def from_the_past(journal: Journal, name: str, version: int | None, by: str | None) -> Deployment:
    now = version_of(journal, name, None)
    if now.version == 1:
        raise BadInput(f"Role {name!r} has only one version.")
    old = version_of(journal, name, now.version - 1 if version is None else version)
    paths = [code for code in PinnedRole(**old.definition).code if code.path and not bundle_in(old.import_roots)]
    if gone := [code.path for code in paths if not is_on_disk(code, old.import_roots)]:
        raise BadInput(f"{gone[0]} has changed since version {old.version}. Put its file back, and try again.")
    roots = {name: old.import_roots}
    return Deployment([old.definition], roots, [], None, by=operator_name(by), version=now.version + 1)


def from_an_edit(journal: Journal, name: str, version: int, changes: JsonObject, by: str | None) -> Deployment:
    """Of that version, which must still be the newest."""
    control = journal.control()
    secrets.learn(control.secret_names())
    if label := secrets.found_in(as_text(changes).encode()):
        raise BadInput(f"That holds the value of {label}, which would be journaled. Leave it out.")
    edited, old = control.declared_role(name).but(**changes), control.roles[name]
    changed = [edited.model_dump(mode="json")] * (edited != control.declared_role(name))
    return Deployment(changed, {name: old.import_roots}, [], None, by=operator_name(by), version=version + 1)


def needs_the_arbiter(journal: Journal, deployment: Deployment) -> bool:
    return bool(holder_of(journal) and deployment.stale_actors(journal.control()))


def infuse(channel: Channel, deployment: Deployment) -> dict[str, int]:
    """The new version of each role that changed. Only new code needs the arbiter, for new processes."""
    journal = channel.journal
    before = journal.control().roles
    if not needs_the_arbiter(journal, deployment):
        deployment.sign(journal)
    elif channel.crew:
        channel.loop.block(channel.crew.command("deploy", deployment))
    else:
        raise BadInput(
            "The role's code changes, for which agents restart. Use a handle from acc.connect that attaches."
        )
    channel.forget_roles()
    return {name: signed.version for name, signed in journal.control().roles.items() if signed != before.get(name)}


def rotate(journal: Journal, name: str, by: str | None) -> str:
    """Returns the new public key."""
    known = journal.control().keys.keys() - {BRIDGE}
    if name not in known:
        why = "Peers have pinned the bridge's key." if name == BRIDGE else f"There is no key {name!r}."
        raise NotFound(f"{why} {suggest(name, known)}")
    public = journal.vault.new_key(name)

    def events(control: Control) -> list[ev.Event]:
        return [ev.KeyRotated(name, public, control.keys_of(name), operator_name(by))]

    change(journal, events)
    return public


def _whole(signed: ev.RoleSigned) -> JsonObject:
    return PinnedRole(**signed.definition).model_dump(mode="json") | {"code": bundle_in(signed.import_roots)}
