"""`role` and `keys rotate`."""

import time
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import acc_ray as acc
from acc_ray.cli.output import AsJson, note, say, say_json, say_rows
from acc_ray.cli.oversight import By

if TYPE_CHECKING:
    from acc_ray.journal.journal import Journal
    from acc_ray.runtime.deployment import Deployment

Name = Annotated[str, typer.Argument(metavar="ROLE")]
Names = Annotated[list[str] | None, typer.Argument(metavar="[ROLE]...", help="By default, all of the project's.")]


def lint(names: Names = None, as_json: AsJson = False) -> None:
    """Check role files, with nothing running. Exits with 1 if one could not be signed."""
    from acc_ray.client.lint import lint_roles

    say_rows("Findings", findings := lint_roles(names or ()), as_json, "The roles are sound.")
    raise typer.Exit(any(finding.level == "error" for finding in findings))


def list_roles(as_json: AsJson = False) -> None:
    """List the roles that are signed."""
    control = journal().control()
    roles = ((control.role(name), signed.version) for name, signed in control.roles.items())
    rows = [
        {"role": role.name, "version": version, "mode": role.mode, "agents": role.replicas, "rules": len(role.rules)}
        | {"tools": len(role.tools), "purpose": role.purpose}
        for role, version in roles
    ]
    say_rows("Roles", rows, as_json, "No role is signed.")


def show(name: Name, version: int | None = None, as_json: AsJson = False) -> None:
    """Print a role as it is signed."""
    from acc_ray.client import versions

    definition = versions.version_of(journal(), name, version).definition
    say_json(definition) if as_json else say(versions.as_yaml(definition), end="")


def history(name: Name, as_json: AsJson = False) -> None:
    """List a role's versions."""
    say_rows(f"Versions of {name}", acc.connect(attach=False).history(name), as_json)


def diff(
    name: Name,
    old: Annotated[int | None, typer.Argument(help="A version. By default, the newest.")] = None,
    new: Annotated[int | None, typer.Argument(help="A version. By default, the files.")] = None,
) -> None:
    """Show how two versions of a role differ, or a version and the files."""
    from acc_ray.client import versions

    before = versions.version_of(opened := journal(), name, old)
    after = (
        versions.from_files(opened, [name]).roles[0]
        if new is None
        else versions.version_of(opened, name, new).definition
    )
    labels = f"version {before.version}", f"version {new}" if new else "the files"
    say(versions.diff(before.definition, after, labels).rstrip("\n") or "They are the same.")


def sign(name: Name, output: Annotated[Path, typer.Option(help="Gets the update.")], by: By = None) -> None:
    """Sign a role from the files as its next version, for `infuse` to apply later."""
    from acc_ray.client import versions
    from acc_ray.journal.home import write_named

    write_named(output, versions.sign_update(journal(), name, by))
    say(f"Wrote {output}. It can be infused once, and only before any other change to {name}.")


def infuse(source: Annotated[str, typer.Argument(metavar="ROLE|FILE")], by: By = None) -> None:
    """Put a role from the files, or a signed update, into force."""
    from acc_ray.client import versions

    opened, is_file = journal(), "." in source or "/" in source
    deployment = (
        versions.from_update(opened, Path(source), by) if is_file else versions.from_files(opened, [source], by)
    )
    _apply(opened, deployment.overriding())


def reload(
    watch: Annotated[bool, typer.Option("--watch", help="Go on, as the files change.")] = False, by: By = None
) -> None:
    """Put every role whose files have changed into force."""
    from acc_ray.client import versions

    if watch:
        _watch(by)
    _apply(opened := journal(), versions.from_files(opened, (), by))


def rollback(
    name: Name, version: Annotated[int | None, typer.Argument(help="By default, the last.")] = None, by: By = None
) -> None:
    """Sign an earlier version again. It stands until the role's files change."""
    from acc_ray.client import versions

    _apply(opened := journal(), versions.from_the_past(opened, name, version, by))


def rotate(name: Annotated[str, typer.Argument(help="arbiter, operator, or an agent.")], by: By = None) -> None:
    """Replace a key, live. What the old one signed still verifies."""
    say(f"The key of {name} is now {acc.connect(attach=False).rotate_key(name, by=by)}.")


def journal() -> "Journal":
    return acc.connect(attach=False)._journal


def _apply(opened: "Journal", deployment: "Deployment") -> None:
    from acc_ray.client import versions

    with acc.connect(attach=versions.needs_the_arbiter(opened, deployment)) as team:
        changed = versions.infuse(team._channel, deployment)
    say("\n".join(f"{name} is at version {version}." for name, version in changed.items()) or "Nothing has changed.")


def _watch(by: str | None) -> None:
    """Each time in a new process, since this one could not import a changed tool again."""
    import subprocess
    import sys

    from acc_ray.config.project import Project

    folder, seen = Project.load().folder, None
    note(f"Watching {folder}. A file with a fault changes nothing.")
    while True:
        patterns = ("*.y*ml", "*.py", "*/*.py", "roles/**/*.y*ml", "mcps/**/*.y*ml")
        with suppress(OSError):
            if seen != (seen := {path: path.stat().st_mtime_ns for each in patterns for path in folder.glob(each)}):
                subprocess.run([sys.executable, "-P", "-m", "acc_ray", "role", "reload", *(["--by", by] if by else [])])
        time.sleep(1)
