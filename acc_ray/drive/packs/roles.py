"""A pack says how its roles behave. What they run on and what they can reach stays the operator's to say."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import PurePosixPath

from acc_ray.config.files import without_blanks
from acc_ray.config.role_files import definition_in, role_from_pack
from acc_ray.core.catalogs import Supply
from acc_ray.core.errors import BadInput, NotFound
from acc_ray.core.pii import Pii
from acc_ray.core.roles import ANY_PACK, EVERY_ROLE, Code, PinnedRole, Role, ToolSpec
from acc_ray.core.values import JsonObject
from acc_ray.drive.bundle import mapping_in
from acc_ray.drive.packs.pack import FolderRef, Pack
from acc_ray.journal.chain import artifact_digest
from acc_ray.tools import skills
from acc_ray.tools.builtin.catalog import BUILTINS

_RUNNING = "model agent_models failover_zones replicas min_replicas idle_timeout_s resources retention_days pii"
_REACHING = (
    "workspace trust_workspace sandbox secrets destinations mcps a2a escalate_to escalate wait_for_peer proposes"
)
OPERATORS = frozenset(f"{_RUNNING} {_REACHING} unlisted".split())
OF_THE_PACK = "pack."  # begins the ids of its rules, which then displace none of the operator's


class Offering:
    """The roles of the packs that are installed, or are about to be."""

    def __init__(self, packs: Mapping[str, Pack], supply: Supply) -> None:
        self._packs, self._supply, self._holders = packs, supply, dict[str, str | None]()
        self.artifacts: list[bytes] = []
        self.notes: list[str] = []

    def roles(
        self, declared: Sequence[Role], signed: Mapping[str, PinnedRole], new: Sequence[Pack], renew: bool
    ) -> list[Role]:
        """The declared ones, and those that the new packs touch. With `renew`, the unlisted ones too."""
        own = {role.name: self._placed(role) for role in declared}
        for name, pack in self._packs.items():
            is_touched = any(each in new for each in self._with_dependencies(pack))
            self.notes += [
                f"The MCP server {e.name} of {pack} is not started." for e in pack.manifest.mcps if is_touched
            ]
            for role in dict.fromkeys(
                [*(r.name for r in pack.manifest.roles), *(r.name for r in signed.values() if r.pack == name)]
            ):
                if (holder := own.get(role) or signed.get(role)) and holder.pack != name:
                    self.notes += [f"The role {role} of {pack} is left out, since the name is taken."] * is_touched
                elif role not in own and (holder is None or (renew and holder.unlisted)):
                    pii, replicas = (
                        Pii(output="redact") if self._supply.redacts else Pii(),
                        holder.replicas if holder else 1,
                    )
                    own[role] = Role(role, pack=name, pii=pii, replicas=replicas, unlisted=True)
                elif role not in own and is_touched:
                    own[role] = _own_half(signed[role])
        self._holders = {role.name: role.pack for role in (*signed.values(), *own.values())}
        return [self._completed(role) if role.pack else role for role in own.values()]

    def behaviour(self, pack: Pack, name: str) -> Role:
        path = next(ref.path for ref in pack.manifest.roles if ref.name == name).removeprefix("./")
        given = definition_in(without_blanks(mapping_in(pack.files, path)), f"{pack}, {path}")
        try:
            if claimed := sorted((OPERATORS | {"pack", "awaited", "awaited_rules", "private"}) & given.keys()):
                raise BadInput(f"{claimed[0]} is for the operator to set, and not for a pack.")
            role, wanted, ignored = role_from_pack(name, given)
            offered = {ref.name: (each, ref) for each in self._with_dependencies(pack) for ref in each.manifest.skills}
            wanted = [*dict.fromkeys([*map(str, role.tools), *wanted])]
            if isinstance(role.output, str) or any(":" in tool for tool in wanted):
                raise BadInput("it names code to import, and a pack's code runs only in the sandbox. Make it a skill.")
            tools = [
                tool if tool in BUILTINS else self._skill(*offered[tool])
                for tool in wanted
                if tool in (*BUILTINS, *offered)
            ]
        except BadInput as error:
            raise BadInput(f"{pack}, {path}: {error}") from None
        ignored += [f"the skill {tool}" for tool in wanted if tool not in (*BUILTINS, *offered)]
        self.notes += [f"{name} of {pack} goes without {', '.join(ignored)}."] * bool(ignored)
        others = (ref.name for ref in pack.manifest.roles if ref.name != name)
        own = [each for each in others if self._holders.get(each, pack.manifest.name) == pack.manifest.name]
        delegates = own if EVERY_ROLE in role.delegates else role.delegates
        if outside := {*delegates, *filter(None, [role.reviewer])} - {*own}:
            raise BadInput(f"{pack}, {path}: it hands work to {min(outside)}, which is no other role of the pack here.")
        prompt = pack.files.get(str(PurePosixPath(path).with_name("system_prompt.md")), b"").decode(
            "utf-8-sig", "replace"
        )
        return role.but(tools=tools, delegates=delegates, instructions=f"{role.instructions}\n\n{prompt}".strip())

    def _placed(self, own: Role) -> Role:
        if own.pack != ANY_PACK:
            return own
        offers = (name for name, pack in self._packs.items() if any(r.name == own.name for r in pack.manifest.roles))
        if (pack := next(offers, None)) is None and own.replicas and not own.purpose:
            raise NotFound(f"The role {own.name!r} has no file under roles/, and no required pack has it.")
        return own.but(pack=pack)

    def _completed(self, own: Role) -> Role:
        """Until its pack has it, it is dormant: it has no agents, and its tasks queue."""
        theirs = Role.model_fields.keys() - OPERATORS - {"name", "pack", "purpose", "rules"}
        if said := sorted(key for key in theirs if _differs(own, key)):
            raise BadInput(f"Role {own.name!r} comes from {own.pack}, which sets its {said[0]}. Leave that out.")
        pack = self._packs.get(own.pack or "")
        if pack is None or all(ref.name != own.name for ref in pack.manifest.roles):
            return own.but(replicas=0, awaited=own.replicas, memory=False, rules=(), awaited_rules=own.rules)
        role, ours = self.behaviour(pack, own.name), {rule.id: rule for rule in (*self._supply.rules, *own.rules)}
        if timeout := self._supply.oversight_timeout_s:
            role = role.but(setpoints=role.setpoints.but(oversight_timeout_s=timeout))
        rules = [*ours.values(), *(rule.but(id=f"{OF_THE_PACK}{rule.id}"[:64]) for rule in role.rules)]
        fields = {key: getattr(own, key) for key in OPERATORS}
        return role.but(pack=own.pack, purpose=own.purpose or role.purpose, rules=rules, **fields)

    def _with_dependencies(self, pack: Pack) -> Iterator[Pack]:
        for need in pack.manifest.depends_on:
            yield from self._with_dependencies(self._packs[need.name]) if need.name in self._packs else ()
        yield pack

    def _skill(self, pack: Pack, ref: FolderRef) -> ToolSpec:
        if "skill.yaml" not in (files := pack.below(ref.path)):
            raise BadInput(f"the skill {ref.name} has no skill.yaml in {ref.path}.")
        said = mapping_in(files, "skill.yaml")
        program = skills.program(
            files, str(said.get("adapter_module") or "adapter"), str(said.get("adapter_class") or "")
        )
        self.artifacts.append(program)
        parameters: JsonObject = {"type": "object", "properties": {}} | skills.checked_schema(
            said.get("input_schema") or {}
        )
        return ToolSpec(
            ref.name,
            effect="read",  # its sandbox has no network, and keeps no file
            risk=said.get("risk_level") or "low",
            description=str(said.get("purpose") or ""),
            parameters=parameters,
            code=Code(artifact_digest(program), is_skill=True),
        )


def _differs(role: Role, key: str) -> bool:
    given, plain = getattr(role, key), getattr(Role(role.name), key)
    return bool(given != plain and (given or plain))


def _own_half(role: PinnedRole) -> Role:
    fields = {key: getattr(role, key) for key in OPERATORS}
    fields |= {"model": (role.model, *role.fallbacks), "agent_models": [each or None for each in role.agent_models]}
    fields["replicas"] = role.awaited or role.replicas
    rules = [rule for rule in role.rules if not rule.id.startswith((OF_THE_PACK, "pii-"))]
    return Role(role.name, pack=role.pack, rules=[*rules, *role.awaited_rules], **fields)
