"""`config`, `completion`, `backup` and `restore`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

import acc_ray as acc
from acc_ray.cli.output import AsJson, note, say, say_json, say_rows
from acc_ray.core.errors import BadInput

Key = Annotated[str, typer.Argument(help="Such as llm.model.")]


def show(
    all: Annotated[bool, typer.Option("--all", help="Also the keys that have no value.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show the settings in force, each with its source."""
    from acc_ray.client.configuration import DEFAULT, settings

    found = [each for each in settings() if all or each.source != DEFAULT or each.value not in (None, [], {})]
    say_rows("Settings", found, as_json)


def get(key: Key, as_json: AsJson = False) -> None:
    """Print one value, and its source on standard error."""
    from acc_ray.client.configuration import settings
    from acc_ray.core.values import as_text

    if (found := settings(key))[0].key != key:
        return say_rows("Settings", found, as_json)
    if as_json:
        return say_json(found[0])
    say("" if found[0].value is None else as_text(found[0].value))
    return note(f"From: {found[0].source}")


def set_key(key: Key, value: str) -> None:
    """Change one line of the configuration, or of the --profile."""
    from acc_ray.client.configuration import change, settings
    from acc_ray.core.errors import NotFound

    say(f"Changed {change(key, value)}. `acc up` applies it.")
    try:
        sources = {each.source for each in settings(key)}
    except NotFound:
        return note(f"{key} is accepted, and has no effect here.")
    for source in (source for source in sources if source.startswith("ACC_")):
        note(f"{source} is set, and outranks it.")
    return None


def unset(key: Key) -> None:
    """Take a key out of the configuration, or of the --profile."""
    from acc_ray.client.configuration import change

    say(f"Changed {change(key, None)}. `acc up` applies it.")


def check() -> None:
    """Load the settings, the models and the roles, and start nothing."""
    from acc_ray.config.project import Project

    project = Project.load()
    project.supply(), project.index(), project.nats(None), project.gateway()
    for name in project.role_names():
        project.completed(project.role(name))
    if idle := project.without_effect(project.role_names()):
        note(idle)
    say("The configuration is valid.")


def profiles(as_json: AsJson = False) -> None:
    """List the files in profiles/, of which --profile lays one over the configuration."""
    from acc_ray.config.layers import profiles_in
    from acc_ray.config.project import config_path

    rows = [{"profile": name, "file": str(path)} for name, path in profiles_in(config_path(None).parent).items()]
    say_rows("Profiles", rows, as_json, "There is none. `acc config set KEY VALUE --profile NAME` makes one.")


def schema(kind: Annotated[str, typer.Argument(help="config, role, plan or eval.")] = "config") -> None:
    """Print a JSON Schema for your editor."""
    from acc_ray.client.configuration import schema_of

    say_json(schema_of(kind))


def completion(shell: Annotated[str, typer.Argument(help="bash, zsh or fish.")]) -> None:
    """Print the script that completes commands: eval "$(acc completion bash)"."""
    from typer.completion import get_completion_script  # type: ignore[attr-defined]

    if shell not in ("bash", "zsh", "fish"):
        raise BadInput(f"{shell!r} is not bash, zsh or fish.")
    say(get_completion_script(prog_name="acc", complete_var="_ACC_COMPLETE", shell=shell))


def backup(file: Path) -> None:
    """Write the journal and its keys to one encrypted file, while the collective runs."""
    team = acc.connect(attach=False)
    say(f"Backed up {team.backup(file, passphrase=_passphrase(confirm=True)):,} events of {team.name} to {file}.")


def restore(file: Path) -> None:
    """Bring a backup back, into a new --home or an empty database."""
    say(str(acc.restore(file, passphrase=_passphrase(confirm=False))))
    say("Make sure that the original no longer runs, then run `acc up` with the same --home.")
    say("Tasks from before ask before each effect.")


def _passphrase(confirm: bool) -> str | None:
    from acc_ray.client.backup import PASSPHRASE
    from acc_ray.governance import secrets

    if secrets.read(PASSPHRASE) or not sys.stdin.isatty():
        return None
    return str(typer.prompt("Passphrase", hide_input=True, confirmation_prompt=confirm))
