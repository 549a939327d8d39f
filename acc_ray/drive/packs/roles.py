"""A pack says how its roles behave. What they run on and what they can reach stays the operator's to say."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import PurePosixPath

from acc_ray.config.files import without_blanks
from acc_ray.config.role_files import definition_in, role_from_pack
from acc_ray.core.errors import BadInput
from acc_ray.core.pii import Pii
from acc_ray.core.roles import EVERY_ROLE, Code, PinnedRole, Role, ToolSpec
from acc_ray.core.values import JsonObject
from acc_ray.drive.bundle import mapping_in
from acc_ray.drive.packs.pack import FolderRef, Pack
from acc_ray.journal.chain import artifact_digest
from acc_ray.tools import skills
from acc_ray.tools.builtin.catalog import BUILTINS

OPERATORS = frozenset(
    [
        "model",
        "agent_models",
        "failover_zones",
        "replicas",
        "min_replicas",
        "idle_timeout_s",
        "resources",
        "workspace",
        "trust_workspace",
        "sandbox",
        "secrets",
        "destinations",
        "mcps",
        "a2a",
        "escalate_to",
        "escalate",
        "wait_for_peer",
        "pii",
        "retention_days",
        "proposes",
    ]
)


class Offering:
    """The roles of the packs that are installed, or are about to be."""

    def __init__(self, packs: Mapping[str, Pack], redacts: bool = False) -> None:
        self._packs, self._pii = packs, Pii(output="redact") if redacts else Pii()
        self.artifacts: list[bytes] = []
        self.notes: list[str] = []

    def roles(self, declared: Sequence[Role], signed: Mapping[str, PinnedRole], new: Sequence[Pack]) -> list[Role]:
        """The declared ones with their packs' behaviour, and what the new packs bring or wake."""
        found = {role.name: self._completed(role) if role.pack else role for role in declared}
        for pack in new:
            name, offered = pack.manifest.name, [ref.name for ref in pack.manifest.roles]
            self.notes += [f"The MCP server {each.name} of {pack} is not started." for each in pack.manifest.mcps]
            for role in dict.fromkeys([*offered, *(each.name for each in signed.values() if each.pack == name)]):
                if (holder := found.get(role) or signed.get(role)) and holder.pack != name:
                    self.notes.append(f"The role {role} of {pack} is left out, since the name is taken.")
                elif role not in found:
                    found[role] = self._completed(
                        _own_half(signed[role]) if role in signed else Role(role, pack=name, pii=self._pii)
                    )
        return [*found.values()]

    def behaviour(self, pack: Pack, name: str) -> Role:
        path = next(ref.path for ref in pack.manifest.roles if ref.name == name).removeprefix("./")
        given = definition_in(without_blanks(mapping_in(pack.files, path)), f"{pack}, {path}")
        try:
            if claimed := sorted((OPERATORS | {"pack", "awaited"}) & given.keys()):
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
        own = [ref.name for ref in pack.manifest.roles if ref.name != name]
        delegates = own if EVERY_ROLE in role.delegates else role.delegates
        if outside := {*delegates, *filter(None, [role.reviewer])} - {*own}:
            raise BadInput(f"{pack}, {path}: it hands work to {min(outside)}, which is no other role of the pack.")
        prompt = pack.files.get(str(PurePosixPath(path).with_name("system_prompt.md")), b"").decode(
            "utf-8-sig", "replace"
        )
        return role.but(tools=tools, delegates=delegates, instructions=f"{role.instructions}\n\n{prompt}".strip())

    def _completed(self, own: Role) -> Role:
        """Until its pack has it, it is dormant: it has no agents, and its tasks queue."""
        if said := sorted(k for k in Role.model_fields.keys() - OPERATORS - {"name", "pack"} if _differs(own, k)):
            raise BadInput(f"Role {own.name!r} comes from {own.pack}, which sets its {said[0]}. Leave that out.")
        pack = self._packs.get(own.pack or "")
        if pack is None or all(ref.name != own.name for ref in pack.manifest.roles):
            return own.but(replicas=0, awaited=own.replicas, memory=False)
        return self.behaviour(pack, own.name).but(pack=own.pack, **{key: getattr(own, key) for key in OPERATORS})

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
    return Role(role.name, pack=role.pack, **fields)
