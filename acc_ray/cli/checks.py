"""`doctor`, `egress check`, `secrets scope` and `models list`. They need nothing running."""

from typing import Annotated

import typer

from acc_ray.cli.output import AsJson, say, say_json, say_rows

OnlyRole = Annotated[str | None, typer.Option("--role", help="This role alone.")]


def doctor(
    probe: Annotated[bool, typer.Option(help="Have each model make one real tool call.")] = True,
    as_json: AsJson = False,
) -> None:
    """Check the setup. Exits with 1 if anything is BROKEN, and not for DEGRADED or DRIFTED."""
    from acc_ray.client.doctor import examine

    findings = []
    for finding in examine(probe):
        findings.append(finding)
        if not as_json:
            say(f"{finding.level:<9} {finding.check}: {finding.detail}")
    if as_json:
        say_json(findings)
    raise typer.Exit(any(finding.level == "BROKEN" for finding in findings))


def check(url: str, role: OnlyRole = None, as_json: AsJson = False) -> None:
    """Say whether http_fetch may reach a URL, without fetching it. Exits with 1 unless it is allowed."""
    from acc_ray.client.survey import Survey

    verdicts = Survey(role).egress(url)
    say_rows(url, verdicts, as_json)
    raise typer.Exit(any(each.verdict != "allow" for each in verdicts))


def scope(role: OnlyRole = None, as_json: AsJson = False) -> None:
    """Show which credentials each role gets. It prints no value."""
    from acc_ray.client.survey import Survey

    say_rows("Secrets", Survey(role).secrets(), as_json, "No role gets a credential.")


def list_models(role: OnlyRole = None, as_json: AsJson = False) -> None:
    """Show each agent's models, in the order in which they are tried."""
    from acc_ray.client.survey import Survey

    say_rows("Models", Survey(role).models(), as_json, "There are no agents.")
