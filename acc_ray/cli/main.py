"""The entry point: the command table, the options that every command takes, and exit codes."""

import argparse
import io
import os
import sys
from collections.abc import Callable
from typing import Annotated, Any

import typer

from acc_ray.cli import demo, inspect, lifecycle, oversight, work
from acc_ray.cli.output import note
from acc_ray.core.errors import AccError, BadInput

_VARIABLES = {"home": "ACC_HOME", "config": "ACC_CONFIG", "collective": "ACC_COLLECTIVE_ID"}
_STYLE: dict[str, Any] = {"rich_markup_mode": None, "pretty_exceptions_enable": False, "add_completion": False}

app = typer.Typer(no_args_is_help=True, context_settings={"help_option_names": ["-h", "--help"]}, **_STYLE)
decisions = typer.Typer(help="List and answer the questions that tasks wait on.", **_STYLE)
models = typer.Typer(help="Manage the embedded model.", no_args_is_help=True, **_STYLE)


@app.callback(invoke_without_command=True)
def acc(
    home: Annotated[str, typer.Option(metavar="DIR", help="The collective's state (ACC_HOME).")] = "",
    config: Annotated[str, typer.Option(metavar="FILE", help="Instead of ./acc-config.yaml (ACC_CONFIG).")] = "",
    collective: Annotated[str, typer.Option(metavar="NAME", help="Which collective (ACC_COLLECTIVE_ID).")] = "",
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """Durable, governed collectives of LLM agents on Ray. New here? Try `acc demo`.

    --home, --config and --collective may stand before or after any command.
    """
    if version:
        from importlib.metadata import version as version_of

        print(version_of("acc-ray"))
        raise typer.Exit


def _add(group: typer.Typer, *commands: Callable[..., None]) -> None:
    for command in commands:
        group.command(command.__name__.removesuffix("_file"))(command)


_add(app, demo.demo, lifecycle.init, lifecycle.up, lifecycle.down, work.run, work.map_file)
_add(app, work.result, work.retry, work.cancel, inspect.status, inspect.logs, inspect.verify)
_add(app, oversight.stop, oversight.resume)
_add(decisions, oversight.pending, oversight.approve, oversight.reject, oversight.resolve)
_add(models, lifecycle.pull)
decisions.callback(invoke_without_command=True)(oversight.overview)
app.add_typer(decisions, name="oversight")
app.add_typer(models, name="models")


def main() -> None:
    shared = argparse.ArgumentParser("acc", add_help=False, allow_abbrev=False)
    for option in _VARIABLES:
        shared.add_argument(f"--{option}")
    words = sys.argv[1:]
    literal = words.index("--") if "--" in words else len(words)
    given, rest = shared.parse_known_args(words[:literal])
    os.environ.update({_VARIABLES[option]: value for option, value in vars(given).items() if value})
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app([*rest, *words[literal:]], prog_name="acc", obj=given)
    except (AccError, TimeoutError) as error:
        note(f"Error: {error}")
        sys.exit(2 if isinstance(error, BadInput) else 1)
