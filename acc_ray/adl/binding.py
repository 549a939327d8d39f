"""What a spec requires of its runtime, against what a binding offers and what can really be enforced."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from acc_ray.adl.spec import Agent, RuntimeBinding
from acc_ray.core.errors import AccError, BadInput
from acc_ray.core.roles import Role
from acc_ray.core.values import JsonObject
from acc_ray.tools.sandbox.run import landlock_abi

SLIVER = 0.001  # of a resource that only marks a kind of node
_OF_THE_SANDBOX = ("sandbox", "restrictedNetwork", "ephemeralFilesystem")


@dataclass
class Match:
    binding: RuntimeBinding | None
    resources: dict[str, float] = field(default_factory=dict)
    warnings: list[JsonObject] = field(default_factory=list)

    @classmethod
    def of(cls, agent: Agent, binding: RuntimeBinding | None, roles: Sequence[Role]) -> "Match":
        """There are no roles if an adapter runs it."""
        match, runtime = cls(binding), agent.spec.runtime
        if binding is None:
            for need in (need for need, wanted in runtime.requirements.items() if wanted and need != "streaming"):
                match.unmet(need, "no --binding is given")
            return match
        selector, name = binding.spec.selector, binding.metadata.name
        if selector.runtimeType.removesuffix("-pi") != runtime.type.removesuffix("-pi"):
            raise AccError(f"The binding {name} is for {selector.runtimeType}, and the spec is for {runtime.type}.")
        if binding.spec.target.type != "local":
            raise BadInput("No pod is started for a spec. Use a local target, in `ray job submit -- acc run SPEC`.")
        for need in (need for need, wanted in runtime.requirements.items() if wanted):
            if not selector.capabilities.get(need):
                match.unmet(need, f"the binding {name} does not offer it")
            elif problem := _problem(need, roles):
                match.unmet(need, problem)
            elif need not in ("streaming", *_OF_THE_SANDBOX):
                match.resources |= {"GPU": 1} if need == "gpu" else {need: SLIVER}
        return match

    def lacks(self, resource: str) -> None:
        del self.resources[resource]
        self.unmet("gpu" if resource == "GPU" else resource, f"no node has the Ray resource {resource}")

    def unmet(self, need: str, why: str) -> None:
        message, name = f"The spec requires {need}, but {why}.", self.binding and self.binding.metadata.name
        if self.binding and self.binding.spec.target.strict:
            raise AccError(f"{message} The binding is strict, so nothing was run.")
        self.warnings.append(
            {"kind": "unmet_runtime_requirement", "requirement": need, "binding": name, "message": message}
        )


def _problem(need: str, roles: Sequence[Role]) -> str:
    tools, servers = {t for role in roles for t in role.tools}, [s for role in roles for s in role.mcps]
    if need != "streaming" and not roles:
        return "an adapter runs on this machine, outside Ray and the sandbox"
    if need in _OF_THE_SANDBOX and servers:
        return "its MCP servers run outside the sandbox"
    if need in _OF_THE_SANDBOX and "shell_exec" in tools and not landlock_abi():
        return "this kernel has no Landlock"
    return "its tools keep files" if need == "ephemeralFilesystem" and tools - {"shell_exec"} else ""
