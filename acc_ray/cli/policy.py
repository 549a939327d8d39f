"""`policy` and `scan`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

import acc_ray as acc
from acc_ray.cli.governing import RULE_HELP, assignments, rule_in
from acc_ray.cli.output import AsJson, note, say, say_json, say_rows, show
from acc_ray.cli.oversight import By
from acc_ray.cli.roles import journal
from acc_ray.core.errors import BadInput


def replay(
    rule: Annotated[list[str] | None, typer.Option(help=RULE_HELP)] = None,
    setpoint: Annotated[list[str] | None, typer.Option(metavar="NAME=VALUE")] = None,
    policy: Annotated[Path | None, typer.Option(help="Your built policy or its folder, or a constitution.")] = None,
    role: Annotated[str | None, typer.Option(help="This role alone.")] = None,
    after: Annotated[int, typer.Option(min=0, max=2**62, help="Only events past this number.")] = 0,
    as_json: AsJson = False,
) -> None:
    """Show which past actions a rule, a setpoint or a policy would have changed. It changes nothing."""
    if not (rule or setpoint or policy):
        raise BadInput(
            "Give --rule, --setpoint or --policy. To check the past against its own, run `acc verify --policy`."
        )
    rules, setpoints = [*map(rule_in, rule or ())], assignments(setpoint or [])
    found = acc.connect(attach=False).replay(role, rules=rules, setpoints=setpoints, policy=policy, after=after)
    say_json(vars(found) | {"changed": found.changed, "counts": dict(found.counts)}) if as_json else show(
        found.tables()
    )


def build() -> None:
    """Build the Rego in policy/ to WASM. It needs opa."""
    from acc_ray.governance import rego

    say(f"Wrote {rego.build(_folder())}. `acc policy apply` or `acc up` puts it into force.")


def test() -> None:
    """Run the tests in policy/. It needs opa."""
    from acc_ray.governance import rego

    passed, report = rego.test(_folder())
    say(report)
    raise typer.Exit(not passed)


def apply(clear: Annotated[bool, typer.Option("--clear", help="Take it out of force.")] = False, by: By = None) -> None:
    """Put the built policy into force, live."""
    from acc_ray.client import policy
    from acc_ray.governance import rego

    if not clear and not (wasm := rego.built(_folder())):
        raise BadInput(f"There is no policy in {_folder()}. Write one, and run `acc policy build`.")
    policy.apply(journal(), None if clear else wasm, by)
    say("Only the constitution and the rules are in force." if clear else "The policy is in force.")


def explain(task_id: Annotated[str, typer.Argument(metavar="TASK")], as_json: AsJson = False) -> None:
    """Show each ruling on a task, and why. With --json, also the gate's whole input."""
    found = acc.connect(attach=False).explain(task_id)
    rows = [
        {name: value for name, value in vars(each).items() if as_json or name not in ("input", "data")}
        for each in found
    ]
    say_rows(f"Rulings on {task_id}", rows, as_json, "The gate has not ruled on it.")


def scan(
    frameworks: Annotated[
        list[str] | None, typer.Argument(help="nist_ai_rmf, eu_ai_act, iso_42001, soc2, or a file.")
    ] = None,
    html: Annotated[Path | None, typer.Option(help="Write a report here.")] = None,
    propose: Annotated[bool, typer.Option("--propose", help="Put each gap before a person.")] = False,
    fail_on: Annotated[
        Literal["high", "medium"] | None, typer.Option(case_sensitive=False, help="Exit with 1 for such a gap.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Check the collective against compliance frameworks."""
    from acc_ray.journal.home import write_named

    if html and html.suffix.lower() not in (".html", ".htm"):
        raise BadInput(f"--html takes the report's own name, such as report.html, and would replace {html}.")
    found = acc.connect(attach=False).scan(*frameworks or (), propose=propose)
    if html:
        write_named(html, found.html().encode())
    say_json(found) if as_json else show(found.tables())
    if propose:
        note(f"{len(found.proposals)} proposals of this scan wait in `acc oversight`.")
    raise typer.Exit(bool(fail_on) and any(gap.severity in ("high", fail_on) for gap in found.gaps))


def _folder() -> Path:
    from acc_ray.config.project import Project
    from acc_ray.governance import rego

    return Project.load().folder / rego.FOLDER
