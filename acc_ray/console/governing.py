"""Rules, setpoints, compliance, roles, models, evaluations and the doctor."""

from acc_ray.client import versions
from acc_ray.client.evals import Evaluation
from acc_ray.console.blocks import Badge, Block, Card, Diff, Field, Form, Link, Links, Note, listing, task_link
from acc_ray.console.seat import Seat
from acc_ray.console.watching import card_of
from acc_ray.core.display import Table, clock
from acc_ray.core.errors import NotFound
from acc_ray.core.roles import MODES
from acc_ray.core.values import as_text
from acc_ray.governance.gate import MEANINGS
from acc_ray.governance.proposals import ADD_RULE


def rules(seat: Seat) -> list[Block]:
    control = seat.channel.control()
    in_force = [(role, each) for role in control.roles for each in seat.team.role(role).rules()]
    proposed = [card_of(seat, each) for each in seat.visit.decisions(limit=1000) if each.tool == ADD_RULE][:20]
    rows = (
        (
            role,
            e.id,
            e.rule.get("tool") or e.rule.get("on", "any tool"),
            e.rule.get("when", "always"),
            Badge(e.rule.get("then", "")),
            e.source,
        )
        for role, e in in_force
    )
    live = [f"{role} {each.id}" for role, each in in_force if each.source != "role"]
    own = [Note(f"Your own Rego is in force too: {control.users_policy[:12]}.")] if control.users_policy else []
    return [
        *proposed,
        *listing(
            "Tier C: rules of roles", "role, rule, on, when, then, source", rows, "No role has a rule of its own."
        ),
        *[Form("withdraw", ["Withdraw"], [Field("rule", "A live rule", options=live)])] * bool(live),
        *listing("Tier B: budgets", "rule, applies when", (each for each in MEANINGS.items() if each[0][0] == "B")),
        *listing("Tier A: the constitution", "rule, applies when", (e for e in MEANINGS.items() if e[0][0] != "B")),
        *own,
    ]


def setpoints(seat: Seat, role: str = "") -> list[Block]:
    if not (names := seat.team.roles()):
        return [Note("There is no role.")]
    found = seat.team.role(role := role or names[0]).get()
    rows = ((e.name, f"{e.value:,g}", f"{e.declared:,g}", "pinned" * e.pinned, e.bounds) for e in found.values())
    fields = [Field("name", "Setpoint", options=[*found]), Field("value", "Value")]
    return [
        Links([Link(name, "setpoints", role=name) for name in names], role),
        Form("setpoint", ["Set", "Pin", "Reset"], fields, {"role": role}),
        *listing(f"Setpoints of {role}", "name, in force, declared, tuner, bounds", rows),
    ]


def compliance(seat: Seat) -> list[Block]:
    note = Note("A scan reads the whole journal. It shows technical measures and their traces, and is no audit.")
    return [note, *seat.jobs.shown("scan", "Scan")]


def roles(seat: Seat) -> list[Block]:
    control = seat.channel.control()
    rows = (
        (
            Link(r.name, "role", name=r.name),
            control.version_of(r.name),
            "dormant" if r.awaited else r.replicas,
            r.mode,
            len(r.tools),
            r.purpose[:200],
        )
        for r in map(control.role, control.roles)
    )
    return listing("Roles", "role, version, agents, mode, tools, purpose", rows, "There is no role.")


def role(seat: Seat, name: str = "") -> list[Block]:
    declared, signed = seat.channel.control().declared_role(name), versions.signed_versions(seat.journal, name)
    fields = [
        Field("purpose", "Purpose", declared.purpose, lines=2),
        Field("instructions", "Instructions", declared.instructions, lines=8),
        Field("mode", "Mode", declared.mode, MODES),
        Field("replicas", "Agents", str(declared.replicas)),
    ]
    fixed, last = {"name": name, "version": str(signed[-1][1].version)}, [each for _, each in signed[-2:]]
    change = versions.diff(last[0].definition, last[-1].definition, ("before", "now"))
    history = ((v.version, v.signed, v.by, ", ".join(v.changed)) for v in versions.history(seat.journal, name)[:-21:-1])
    hint = Note(
        "An edit here stands until the role's file says something new. Tools and rules are changed in the file."
    )
    return [
        Card(f"{name}, version {fixed['version']}", [Form("edit", ["Infuse"], fields, fixed), hint]),
        *listing(
            "Tools",
            "tool, effect, risk, description",
            ((t.name, t.effect, t.risk, t.description) for t in declared.tools),
        ),
        *[Card("The last change", [Diff(change)])] * bool(change),
        *listing("Versions", "version, signed, by, changed", history),
        Form("reload", ["Infuse from its file", *["Roll back"] * (len(signed) > 1)], fixed={"name": name}),
    ]


def models(seat: Seat) -> list[Block]:
    control = seat.channel.control()
    chains = ((role.name, chain) for role in map(control.role, control.roles) for chain in role.chains)
    rows = ((name, order, m.backend, str(m), m.zone) for name, chain in chains for order, m in enumerate(chain, 1))
    return listing(
        "Models, in the order in which they are tried", "role, order, backend, model, zone", rows, "No role has agents."
    )


def evals(seat: Seat, id: str = "") -> list[Block]:
    history = seat.team.evals.history(300)
    if not (chosen := [each for each in history if id in ("", each.id)]) and id:
        raise NotFound("That evaluation is not among the newest. See `acc eval history`.")
    rows = (
        (Link(clock(each.at), "evals", id=each.id), Badge("pass" if each.ok else "fail"), each.score)
        for each in history
    )
    return [
        *seat.jobs.shown("evaluate", "Run the prompts in evals/"),
        *(_verdicts(chosen[0]) if chosen else ()),
        *listing("History", "time, result, passed", rows, "None has been run."),
    ]


def _verdicts(evaluation: Evaluation) -> list[Block]:
    rows = (
        (
            task_link(v.task_id, v.name),
            v.side,
            Badge("pass" if v.passed else "fail"),
            f"{v.millis:,} ms",
            " ".join(v.misses) or as_text(v.output)[:200],
        )
        for v in evaluation.verdicts
    )
    return listing(f"Evaluation of {clock(evaluation.at)}", "prompt, side, result, took, answer or fault", rows)


def doctor(seat: Seat) -> list[Block]:
    if not seat.jobs.has_run("doctor"):
        seat.jobs.start("doctor", lambda: examined(seat))
    return seat.jobs.shown("doctor", "Check again")


def examined(_: Seat) -> list[Block]:
    from acc_ray.client.doctor import examine

    rows = [(Badge(each.level), each.check, each.detail) for each in examine(call_models=False)]
    return [Table("Checks", ("finding", "check", "detail"), rows), Note("`acc doctor` also tries each model.")]
