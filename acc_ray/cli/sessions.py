"""`chat`, and `sessions list`, `show`, `resume`, `export` and `verify`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

import acc_ray as acc
from acc_ray.cli import specs
from acc_ray.cli.output import AsJson, note, read_line, say, say_json, say_rows, show
from acc_ray.cli.work import Mode, Principal, checked_options, report, with_agents
from acc_ray.core.errors import BadInput, NotFound, QueueFull, suggest

SessionId = Annotated[str, typer.Argument(metavar="SESSION")]
Role = Annotated[str | None, typer.Option(help="Only this role's.")]


def chat(
    role: Annotated[str, typer.Argument(help="Whom to talk to: a role, or an ADL spec's file.")] = "assistant",
    session: Annotated[str | None, typer.Option(help="Add to this session, or begin one of this id.")] = None,
    principal: Principal = None,
    mode: Mode = None,
    resume: specs.Resume = None,
    binding: specs.Binding = None,
) -> None:
    """Talk to a role, a line at a time. Ctrl-C cancels a turn, and Ctrl-D or /exit leaves."""
    checked_options(principal, mode, False)
    session = resume or session
    if specs.is_spec(role):
        from acc_ray.adl.runner import Runner, new_session_id

        runner, id = Runner(Path(role), binding), session or new_session_id()

        if runner.adapter and mode:
            raise BadInput("An adapter passes no gate, so it takes no --mode.")

        def work(team: "acc.Collective") -> int:
            for warning in runner.match.warnings:
                note(warning["message"])
            if runner.adapter:
                return specs.chat_through_adapter(runner, team, id, principal)
            return _talk(team, team.session(runner.role, id, principal), mode)

        raise typer.Exit(runner.with_team(work))
    raise typer.Exit(with_agents([role], lambda team: _talk(team, team.session(role, session, principal), mode)))


def list_sessions(role: Role = None, principal: Principal = None, as_json: AsJson = False) -> None:
    """List the sessions, the newest first."""
    say_rows("Sessions", _matching(acc.connect(attach=False), role, principal), as_json, "There is no session.")


def show_session(id: SessionId, role: Role = None, principal: Principal = None, as_json: AsJson = False) -> None:
    """Print what was asked and answered."""
    session = _find(acc.connect(attach=False), id, role, principal)
    say_json(session.messages()) if as_json else show(session.tables())


def resume(id: SessionId, role: Role = None, principal: Principal = None, mode: Mode = None) -> None:
    """Chat on, in a new session that names the one it continues."""
    old = _find(acc.connect(attach=False), id, role, principal)
    checked_options(principal, mode, False)
    raise typer.Exit(
        with_agents([old.role], lambda team: _talk(team, team.session(old.role, id, old.principal).resume(), mode))
    )


def export(id: SessionId, role: Role = None, principal: Principal = None) -> None:
    """Print its inputs, rulings, tool calls and answers as JSON Lines."""
    for record in _find(acc.connect(attach=False), id, role, principal).export():
        say_json(record, indent=-1)


def verify(id: SessionId, role: Role = None, principal: Principal = None, as_json: AsJson = False) -> None:
    """Check the journal, and that the gate allowed all that the session did."""
    found = _find(acc.connect(attach=False), id, role, principal).verify()
    gated = "The gate allowed all that was done" if found.all_gated else "Something was done without the gate's leave"
    say_json(found) if as_json else say(f"{found.journal} {gated} in these {found.turns} turns.")
    raise typer.Exit(0 if found.ok else 1)


def _matching(team: "acc.Collective", role: str | None, principal: str | None) -> "list[acc.SessionInfo]":
    return [each for each in team.sessions() if role in (None, each.role) and principal in (None, each.principal)]


def _find(team: "acc.Collective", id: str, role: str | None, principal: str | None) -> "acc.Session":
    known = _matching(team, role, principal)
    if not (found := [each for each in known if each.id == id]):
        raise NotFound(f"There is no session {id!r}. {suggest(id, [each.id for each in known[:10]])}")
    if len(found) > 1:
        owners = ", ".join(f"--role {each.role} --principal {each.principal!r}" for each in found[:5])
        raise BadInput(f"Several sessions are called {id!r}. Say which: {owners}.")
    return team.session(found[0].role, id, found[0].principal)


def _talk(team: "acc.Collective", session: "acc.Session", mode: str | None) -> int:
    note(
        f"Session {session.id} with {session.role}"
        + (f", continuing {session.continues}." if session.continues else ".")
    )
    code, at_terminal = 0, sys.stdin.isatty()
    if at_terminal:
        import readline  # noqa: F401 - importing it gives `input` a history and editing keys
    while (line := read_line("> " if at_terminal else "")) not in (None, "/exit", "/quit"):
        task = None
        try:
            if line:
                code = max(code, report(task := session.submit(line, mode=mode), False, False, advise=not at_terminal))
                while at_terminal and _decide(team, task):
                    report(task, False, False, advise=False)
        except (BadInput, QueueFull) as error:
            note(f"Error: {error}")
            code = 2
        except KeyboardInterrupt:
            if task:
                task.cancel()
            note("\nCancelled.")
            if not at_terminal:
                raise
    return 0 if at_terminal else code


def _decide(team: "acc.Collective", task: "acc.Task") -> bool:
    """Whether the person answered a question of the task's. Any other reply leaves it open."""
    for decision in (each for each in task.decisions() if each.kind == "approval"):
        show(decision.tables())
        if (reply := (read_line("Approve? [yes/no/later] ") or "").lower()) in ("y", "yes", "n", "no"):
            (team.approve if reply.startswith("y") else team.reject)(decision)
            return True
    if task.state == "waiting":
        note(f"It goes on once it is answered in `acc oversight`. Then `acc result {task.id}` prints the answer.")
    return False
