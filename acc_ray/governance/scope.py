"""Which credentials a role's tools are kept from."""

from collections.abc import Collection

from acc_ray.core.roles import PinnedRole
from acc_ray.governance import secrets


def hidden_from(role: PinnedRole, named_by_any: Collection[str]) -> set[str]:
    """Whatever is named for others. A role that lists its `secrets` loses all else that looks like a credential too."""
    if role.secrets is None:
        own, others = {name for model in role.models for name in model.key_names}, set(named_by_any)
    else:
        own, others = set(role.secrets), {*named_by_any, *secrets.credentials()}
    hidden = _with_files(others) - _with_files(own)
    # The agent itself needs Ray's token and the way to its proxy.
    return {name for name in hidden if not name.startswith("RAY_") and not name.upper().endswith("_PROXY")}


def _with_files(names: set[str]) -> set[str]:
    return names | {f"{name}_FILE" for name in names}
