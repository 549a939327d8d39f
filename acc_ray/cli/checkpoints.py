"""`checkpoints list`, `show`, `restore` and `prune`. They need nothing running."""

from dataclasses import asdict
from typing import Annotated

import typer

import acc_ray as acc
from acc_ray.cli import output
from acc_ray.cli.output import AsJson, say, say_json
from acc_ray.cli.oversight import By
from acc_ray.core.errors import BadInput


def list_checkpoints(
    task: Annotated[str | None, typer.Option(help="This task's alone.")] = None, as_json: AsJson = False
) -> None:
    """List the files that were saved before edits, oldest first."""
    found = acc.connect(attach=False).checkpoints.list(task)
    if as_json:
        say_json([*found])
    else:
        output.show(found.tables()) if found else say("There are no checkpoints.")


def show(checkpoint: int, as_json: AsJson = False) -> None:
    """Show one, and how its file has changed since."""
    checkpoints = acc.connect(attach=False).checkpoints
    found, diff = checkpoints.get(checkpoint), checkpoints.diff(checkpoint)
    if as_json:
        say_json(asdict(found) | {"diff": diff})
    else:
        output.show(found.tables())
        say(f"\n{diff}")


def restore(
    checkpoint: Annotated[int | None, typer.Argument()] = None,
    task: Annotated[str | None, typer.Option(help="Instead, undo all edits of this task.")] = None,
    by: By = None,
) -> None:
    """Put a file back as it was. What that replaces becomes a checkpoint too."""
    if (checkpoint is None) == (task is None):
        raise BadInput("Give either a checkpoint's id or --task.")
    checkpoints = acc.connect(attach=False).checkpoints
    for undo in (
        [checkpoints.restore(checkpoint, by=by)] if checkpoint is not None else checkpoints.undo(task or "", by=by)
    ):
        say(f"Restored {undo.path}. To take that back: acc checkpoints restore {undo.id}")


def prune(
    older_than: Annotated[float, typer.Option(min=0, metavar="DAYS", help="0 erases all.")] = 30, by: By = None
) -> None:
    """Erase old checkpoints for good. Those of open tasks are kept."""
    pruned = acc.connect(attach=False).checkpoints.prune(older_than, by=by)
    say(f"Pruned {len(pruned)} older than {older_than:g} days, which held {sum(c.size or 0 for c in pruned):,} bytes.")
