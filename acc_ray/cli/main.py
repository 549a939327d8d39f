"""The entry point: the command table, the options that every command takes, and exit codes."""

import argparse
import io
import os
import sys
from collections.abc import Callable
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from acc_ray.cli import (
    checkpoints,
    checks,
    configuring,
    console,
    demo,
    drive,
    evals,
    governing,
    inference,
    inspect,
    lifecycle,
    mcp,
    memory,
    onboarding,
    outside,
    oversight,
    packs,
    peers,
    plans,
    policy,
    roles,
    sessions,
    specs,
    standing,
    work,
)
from acc_ray.cli.output import note
from acc_ray.core.errors import AccError, BadInput

_VARIABLES = {"home": "ACC_HOME", "config": "ACC_CONFIG", "collective": "ACC_COLLECTIVE_ID", "profile": "ACC_PROFILE"}
_STYLE: dict[str, Any] = {"rich_markup_mode": None, "pretty_exceptions_enable": False, "add_completion": False}

_TOPICS = {
    "Start here": "demo init up run chat status tui down",
    "Work": "map plan schedule objective sessions result retry cancel",
    "Oversee": "oversight stop resume logs doctor verify eval",
    "Govern": "role setpoints rules policy agent evidence scan keys checkpoints egress secrets",
    "Teach": "feedback memory drive quarantine grants pkg",
    "Connect": "serve access hooks peers bridge mcp models inference validate compile",
    "Run it": "config backup restore journal node keep completion",
}


class _ByTopic(TyperGroup):
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        for topic, names in _TOPICS.items():
            with formatter.section(topic):
                formatter.write_dl(
                    [(f"{name:<11}", self.commands[name].get_short_help_str(100)) for name in names.split()]
                )


app = typer.Typer(
    cls=_ByTopic, no_args_is_help=True, context_settings={"help_option_names": ["-h", "--help"]}, **_STYLE
)


@app.callback(invoke_without_command=True)
def acc(
    home: Annotated[str, typer.Option(metavar="DIR", help="The collective's state (ACC_HOME).")] = "",
    config: Annotated[str, typer.Option(metavar="FILE", help="Instead of ./acc-config.yaml (ACC_CONFIG).")] = "",
    collective: Annotated[str, typer.Option(metavar="NAME", help="Which collective (ACC_COLLECTIVE_ID).")] = "",
    profile: Annotated[str, typer.Option(metavar="NAME", help="Lay profiles/NAME.yaml over it (ACC_PROFILE).")] = "",
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """Durable, governed collectives of LLM agents on Ray. New here? Try `acc demo`.

    --home, --config, --collective and --profile may stand before or after any command.
    """
    if version:
        from importlib.metadata import version as version_of

        print(version_of("acc-ray"))
        raise typer.Exit


def _add(group: typer.Typer, *commands: Callable[..., None]) -> typer.Typer:
    for command in commands:
        group.command(command.__name__.partition("_")[0])(command)  # map_file is `map`, list_models is `list`
    return group


def _group(name: str, purpose: str, *commands: Callable[..., None], **named: Callable[..., None]) -> None:
    app.add_typer(group := _add(typer.Typer(help=purpose, no_args_is_help=True, **_STYLE), *commands), name=name)
    for word, command in named.items():
        group.command(word)(command)


_add(app, demo.demo, onboarding.init, checks.doctor, lifecycle.up, lifecycle.down, work.run, sessions.chat)
_add(app, work.map_file, work.result, work.retry, work.cancel, inspect.status, inspect.logs, inspect.verify)
_add(app, memory.feedback, oversight.stop, oversight.resume, lifecycle.keep, policy.scan)
_add(app, console.tui, configuring.backup, configuring.restore, configuring.completion)
_add(app, outside.serve, specs.validate, specs.compile_spec)
app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})(lifecycle.node)
decisions = typer.Typer(help="List and answer the questions that tasks wait on.", **_STYLE)
decisions.callback(invoke_without_command=True)(oversight.overview)
app.add_typer(
    _add(decisions, oversight.pending, oversight.approve, oversight.reject, oversight.resolve), name="oversight"
)
_group("peers", "Let collectives call each other.", peers.invite, peers.join, peers.list_peers, peers.remove)
_group(
    "access",
    "Say who may use `acc serve`.",
    outside.token,
    outside.admit,
    outside.revoke,
    outside.list_grants,
    outside.whoami,
)
_group("hooks", "Manage webhooks, in and out.", outside.add_hook, outside.list_hooks, outside.test, outside.remove)
_group("bridge", "Link collectives on different clusters.", peers.init)
_group("plan", "Check, run and watch plans.", plans.validate, plans.run, plans.watch)
_group(
    "sessions",
    "Read and resume conversations.",
    sessions.list_sessions,
    sessions.show_session,
    sessions.resume,
    sessions.export,
    sessions.verify,
)
_group(
    "schedule",
    "Run work at set times.",
    standing.add,
    **standing.steering("schedule", "remove") | {"run-once": standing.run_once},
)
_group("objective", "Have a role pursue a goal.", standing.new, **standing.steering("objective", "cancel"))
_group(
    "checkpoints",
    "See and undo agents' edits.",
    checkpoints.list_checkpoints,
    checkpoints.show,
    checkpoints.restore,
    checkpoints.prune,
)
_group("models", "See the agents' models, and fetch the embedded one.", checks.list_models, lifecycle.pull)
_group(
    "memory",
    "Search, teach and erase the memory.",
    memory.search,
    memory.remember,
    memory.ingest,
    memory.stats,
    memory.learn,
    memory.forget,
    memory.rebuild,
)
_group(
    "drive",
    "Keep and share genomes: advice that has proved useful.",
    drive.status,
    drive.list_genomes,
    drive.query,
    drive.add,
    drive.scan,
    drive.ingest,
    drive.export,
    drive.sync,
    drive.pull,
    drive.promote,
    drive.lineage,
    drive.evolve,
    drive.remove,
    drive.snapshot,
    drive.snapshots,
    drive.pin,
    drive.restore,
)
_group(
    "quarantine",
    "Check what came from outside.",
    drive.list_held,
    drive.show_held,
    drive.validate,
    drive.approve,
    drive.reject,
    drive.hold,
)
_group(
    "grants",
    "Let agents and peers have genomes.",
    drive.mint,
    drive.narrow,
    drive.check,
    drive.revoke,
    drive.list_grants,
)
_group(
    "pkg",
    "Build, sign and install packs of roles.",
    packs.init,
    packs.build,
    packs.keygen,
    packs.sign,
    packs.verify,
    packs.inspect,
    packs.install,
    packs.list_packs,
    packs.search,
    packs.publish,
)
_group(
    "config",
    "See and change the settings.",
    configuring.show,
    configuring.get,
    configuring.set_key,
    configuring.unset,
    configuring.check,
    configuring.profiles,
    configuring.schema,
)
_group("eval", "Test roles on golden prompts.", evals.validate, evals.run, evals.schedule, evals.history)
_group("inference", "Serve models on the cluster.", inference.up, inference.status, inference.down, inference.render)
_group("journal", "Move the journal between SQLite and PostgreSQL.", lifecycle.migrate)
_group(
    "role",
    "Check, compare and change roles, live.",
    roles.lint,
    roles.list_roles,
    roles.show,
    roles.diff,
    roles.history,
    roles.infuse,
    roles.reload,
    roles.sign,
    roles.rollback,
)
_group(
    "setpoints", "See and change setpoints, live.", governing.get, governing.set_values, governing.pin, governing.reset
)
_group("rules", "See and change rules, live.", governing.list_rules, governing.add, governing.remove)
_group(
    "policy",
    "Try changes on history, and add Rego of your own.",
    policy.replay,
    policy.explain,
    policy.build,
    policy.test,
    policy.apply,
)
_group(
    "agent", "See and steer single agents.", governing.list_agents, governing.nudge, governing.level, governing.isolate
)
_group("evidence", "Take in what monitors of the kernel saw.", governing.ingest, governing.show, governing.clear)
_group("keys", "Replace keys.", roles.rotate)
_group("mcp", "Manage MCP servers.", mcp.add, mcp.list_servers, mcp.test, mcp.remove)
_group("egress", "See where agents may connect.", checks.check)
_group("secrets", "See which credentials agents get.", checks.scope)


def main() -> None:
    shared = argparse.ArgumentParser("acc", add_help=False, allow_abbrev=False)
    for option in _VARIABLES:
        shared.add_argument(f"--{option}")
    words = sys.argv[1:]
    literal = words.index("--") if "--" in words else len(words)
    given, rest = shared.parse_known_args(words[:literal])
    os.environ.update({_VARIABLES[option]: value for option, value in vars(given).items() if value})
    if "_ACC_COMPLETE" in os.environ:
        from typer.completion import completion_init  # type: ignore[attr-defined]

        completion_init()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding=None if sys.stdout.isatty() else "utf-8", errors="backslashreplace")
    try:
        app([*rest, *words[literal:]], prog_name="acc", obj=given)
    except (AccError, TimeoutError) as error:
        note(f"Error: {error}")
        sys.exit(2 if isinstance(error, BadInput) else 1)
