"""What a role may propose to change in its collective. Each is a tool of high risk, so a person decides on it."""

import re

from acc_ray.core.errors import ToolError
from acc_ray.core.roles import INFUSE, SPAWN, UPDATE, PinnedRole
from acc_ray.core.values import JsonObject

AMENDABLE = ("replicas", "purpose", "instructions")
PROPOSING = (
    "Only if you are asked to change the team, write [PROPOSE_SPAWN:role::why] for one more agent, or "
    "[PROPOSE_ROLE_UPDATE:role:instructions=new text:why]. A person then decides. The roles are: {}."
)
INFUSING = "If the team lacks a role that a pack has, write [PROPOSE_INFUSE:@scope/pack:why]."


def proposal_in(marker: str, role: str, words: str) -> tuple[str, JsonObject]:
    """The tool and the arguments that one of ACC's markers stands for."""
    if marker == "PROPOSE_SPAWN":
        return SPAWN, {"role": role, "reason": words.split(":", 1)[-1].strip()}
    if marker == "PROPOSE_INFUSE":
        return INFUSE, {"pack": role.strip(), "reason": words.strip()}
    changes, reason, *_ = *re.split(r":(?![ /\d])", words, maxsplit=1), ""  # other colons belong to the text
    pairs = (change.partition("=") for change in re.split(r";(?= *\w+=)", changes) if change.strip())
    return UPDATE, {"role": role, "reason": reason.strip()} | {key.strip(): text.strip() for key, _, text in pairs}


def amended(role: PinnedRole, tool: str, args: JsonObject) -> PinnedRole:
    if tool == SPAWN:
        return role.but(replicas=role.replicas + 1)
    if not (changes := {name: args[name] for name in ("purpose", "instructions") if args.get(name) is not None}):
        raise ToolError("it changes nothing. Give a new purpose or new instructions.")
    return role.but(**changes)
