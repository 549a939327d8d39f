"""`eval`."""

from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

import acc_ray as acc
from acc_ray.cli.output import AsJson, note, say, say_json, say_rows, show
from acc_ray.cli.work import journal_with, with_agents

Sources = Annotated[list[Path] | None, typer.Argument(help="Files or folders. By default, evals/.")]


def validate(sources: Sources = None) -> None:
    """Check golden prompts without running them."""
    from acc_ray.client.evals import load_goldens

    say(f"Valid golden prompts: {len(load_goldens(sources or ()))}.")


def run(
    sources: Sources = None,
    version: Annotated[list[int] | None, typer.Option(help="Compare with this version's words and model.")] = None,
    model: Annotated[list[str] | None, typer.Option(help="Compare with this id under `models`.")] = None,
    junit: Annotated[Path | None, typer.Option(help="Also write JUnit's XML here.")] = None,
    mlflow: Annotated[bool, typer.Option("--mlflow", help="Also log to MLFLOW_TRACKING_URI.")] = False,
    concurrency: Annotated[int, typer.Option(min=1)] = 1,
    as_json: AsJson = False,
) -> None:
    """Run golden prompts, with their roles' real tools. Exits with 1 if one fails."""
    from acc_ray.client import eval_reports
    from acc_ray.client.evals import load_goldens
    from acc_ray.journal.home import write_named

    goldens, tracker = load_goldens(sources or ()), eval_reports.Mlflow() if mlflow else None

    if junit:
        with suppress(OSError):  # writing it says why
            junit.parent.mkdir(parents=True, exist_ok=True)

    def work(team: "acc.Collective") -> int:
        _note_edits({each.target_role for each in goldens})
        done = team.evals.run(*goldens, versions=version or (), models=model or (), concurrency=concurrency)
        say_json(asdict(done) | {"ok": done.ok}) if as_json else show(done.tables())
        if junit:
            write_named(junit, eval_reports.junit(done))
        if tracker:
            tracker.log(done, team.name)
        return int(not done.ok)

    raise typer.Exit(with_agents({each.target_role for each in goldens}, work))


def _note_edits(roles: set[str]) -> None:
    from acc_ray.cli.roles import journal
    from acc_ray.client import versions
    from acc_ray.config.project import Project

    for role in filter(Project.load().has_role, sorted(roles)):
        with suppress(acc.AccError):
            signed = versions.version_of(opened := journal(), role, None)
            if versions.diff(signed.definition, versions.from_files(opened, [role]).roles[0], ("", "")):
                note(f"This tests version {signed.version} of {role}, not its changed files. See `acc role infuse`.")


def schedule(
    cron: Annotated[str, typer.Argument(help="Such as @daily or '0 7 * * 1-5'.")],
    sources: Sources = None,
    timezone: str = "UTC",
) -> None:
    """Run golden prompts at set times. `acc schedule` lists and removes them."""
    from acc_ray.client.evals import load_goldens
    from acc_ray.client.standing import on_cron

    on_cron("eval", cron, timezone)
    goldens = load_goldens(sources or ())
    team = journal_with({each.target_role for each in goldens})
    say_rows("Schedules", [each.status() for each in team.evals.schedule(cron, *goldens, timezone=timezone)], False)
    if not team.status().running:
        note("They run while the collective is up.")


def history(last: Annotated[int, typer.Option("--last", "-n", min=1)] = 20, as_json: AsJson = False) -> None:
    """List past evaluations, the newest first."""
    from acc_ray.core.display import clock

    found = acc.connect(attach=False).evals.history()[:last]
    failed = ([*dict.fromkeys(v.name for v in each.verdicts if not v.passed)] for each in found)
    rows = [
        {"time": clock(e.at), "passed": e.score, "failed": ", ".join(f)} for e, f in zip(found, failed, strict=True)
    ]
    say_rows("Evaluations", found if as_json else rows, as_json, "None has been run.")
