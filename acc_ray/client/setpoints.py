"""A role's live setpoints and rules."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from msgspec.structs import replace

from acc_ray.client.channel import Channel, operator_name, operator_reason
from acc_ray.core import events as ev
from acc_ray.core.control import Control
from acc_ray.core.display import Displayed, Table
from acc_ray.core.errors import BadInput, NotFound, suggest
from acc_ray.core.rules import Rule
from acc_ray.core.setpoints import bounds_of, checked_setpoint, values_of, with_values
from acc_ray.governance.changes import adding_rule, change

_BOUNDS = {"minimum": "from", "exclusiveMinimum": "above", "maximum": "to"}


@dataclass(frozen=True)
class Setpoint:
    name: str
    value: float
    declared: float  # by the role itself
    pinned: bool
    bounds: str


@dataclass(frozen=True)
class RuleInForce:
    id: str
    rule: Mapping[str, object]
    source: str  # "role", or who added it live


class LiveRole(Displayed):
    """What outranks a role's own definition. It needs no arbiter, and lasts through starts."""

    def __init__(self, channel: Channel, name: str) -> None:
        self._channel, self._journal = channel, channel.journal
        self.name = self._journal.control().declared_role(name).name

    def get(self) -> dict[str, Setpoint]:
        control = self._journal.control()
        role, declared = control.role(self.name), values_of(control.declared_role(self.name))
        pinned, found = {*role.pinned, *control.setpoints_of(self.name).pinned}, {}
        for name, value in values_of(role).items():
            limits = bounds_of(role, name)
            bounds = " ".join(f"{word} {limits[key]:g}" for key, word in _BOUNDS.items() if key in limits)
            found[name] = Setpoint(name, value, declared[name], name in pinned, bounds)
        return found

    def set(self, values: Mapping[str, object], *, reason: str = "", by: str | None = None) -> None:
        def edit(control: Control, held: ev.SetpointsSigned) -> ev.SetpointsSigned:
            typed = values_of(with_values(control.role(self.name), values))
            return replace(held, values=held.values | {name: typed[name] for name in values})

        self._edit(edit, reason, by)

    def pin(self, *names: str, pinned: bool = True, by: str | None = None) -> None:
        """The tuner leaves them as they are."""

        def edit(control: Control, held: ev.SetpointsSigned) -> ev.SetpointsSigned:
            known = {checked_setpoint(control.role(self.name), name) for name in names}
            return replace(held, pinned=tuple(sorted({*held.pinned, *known} if pinned else {*held.pinned} - known)))

        self._edit(edit, "", by)

    def reset(self, *names: str, by: str | None = None) -> None:
        """Back to the role's own values, and unpinned. With no names, all of them."""

        def edit(control: Control, held: ev.SetpointsSigned) -> ev.SetpointsSigned:
            role = control.role(self.name)
            gone = [checked_setpoint(role, name) for name in names or values_of(role)]
            values = {name: value for name, value in held.values.items() if name not in gone}
            return replace(held, values=values, pinned=tuple(name for name in held.pinned if name not in gone))

        self._edit(edit, "", by)

    def rules(self) -> list[RuleInForce]:
        control = self._journal.control()
        live = {id: signed.by for (role, id), signed in control.rules.items() if role == self.name and signed.rule}
        own = {rule.id for rule in control.declared_role(self.name).rules}
        sources = (
            (rule, "role" if rule.id in own else live.get(rule.id, "")) for rule in control.role(self.name).rules
        )
        return [RuleInForce(r.id, r.model_dump(exclude={"id"}, exclude_defaults=True), source) for r, source in sources]

    def add_rule(self, rule: Rule, *, by: str | None = None) -> None:
        """Once this returns, no call is cleared without it."""
        from acc_ray.governance.gate import check_patterns
        from acc_ray.governance.wasm import Policy

        if not isinstance(rule, Rule):
            raise BadInput(f"rule takes an acc.Rule, not {rule!r:.60}.")
        if any("matches" in tests for tests in rule.when.values()):
            role = self._journal.control().declared_role(self.name)
            check_patterns(Policy.load(self._journal.home.path / "cache"), role.but(rules=[rule]))
        change(self._journal, lambda control: [adding_rule(control, self.name, rule, operator_name(by))])

    def remove_rule(self, id: str, *, by: str | None = None) -> None:
        def withdraw(control: Control) -> list[ev.Event]:
            live = [signed.id for signed in control.rules.values() if signed.role == self.name and signed.rule]
            if id not in live:
                raise NotFound(f"No rule {id!r} was added live to {self.name!r}. {suggest(id, live)}")
            return [ev.RuleSigned(self.name, id, None, operator_name(by))]

        change(self._journal, withdraw)

    def tables(self) -> list[Table]:
        rows = [[*vars(each).values()] for each in self.get().values()]
        return [Table(f"Setpoints of {self.name}", ("name", "value", "declared", "pinned", "bounds"), rows)]

    def _edit(
        self, edit: Callable[[Control, ev.SetpointsSigned], ev.SetpointsSigned], reason: str, by: str | None
    ) -> None:
        who, why = operator_name(by), operator_reason(self._journal, reason)

        def events(control: Control) -> list[ev.Event]:
            return [replace(edit(control, control.setpoints_of(self.name)), by=who, reason=why, set_at=control.version)]

        change(self._journal, events)
        self._channel.forget_roles()
