"""`mcp add`, `list`, `test` and `remove`."""

import shlex
from typing import TYPE_CHECKING, Annotated

import typer

from acc_ray.cli.output import AsJson, note, say, say_rows
from acc_ray.core.errors import BadInput

if TYPE_CHECKING:
    from acc_ray.config.project import Project
    from acc_ray.core.mcp import McpServer

Many = list[str] | None


def add(
    name: str,
    command: Annotated[Many, typer.Argument(help="The program and its arguments, after --.")] = None,
    url: Annotated[str | None, typer.Option(help="Instead of a program, a streamable HTTP server.")] = None,
    token_env: Annotated[str | None, typer.Option(help="The variable that holds its bearer token.")] = None,
    secret: Annotated[Many, typer.Option(help="The name of a secret that the program gets.")] = None,
    env: Annotated[Many, typer.Option(metavar="NAME=VALUE", help="A variable that is no secret.")] = None,
    read: Annotated[Many, typer.Option(metavar="TOOL", help="You vouch that this tool only reads.")] = None,
) -> None:
    """Try a server, and write mcps/NAME/mcp.yaml."""
    from acc_ray.config.project import Project
    from acc_ray.core.mcp import McpServer, McpTool

    if any("=" not in pair for pair in env or ()):
        raise BadInput("--env takes NAME=VALUE. To hand on a secret by its name, use --secret.")
    project = Project.load()
    server = McpServer(
        name,
        command=tuple(command or ()),
        url=url,
        token_env=token_env,
        secrets=tuple(secret or ()),
        env={key: value for key, _, value in (pair.partition("=") for pair in env or ())},
        tools=dict.fromkeys(read or (), McpTool(effect="read")),
    )
    tools = _tools(project, server)
    path = project.mcps.add(server)
    say_rows(f"Tools of {name}", tools, False, "It offers no tools.")
    say(f"\nWrote {path}. Give it to a role with `mcps: [{name}]`, then run `acc up`.")


def list_servers(as_json: AsJson = False) -> None:
    """List the project's servers, and the roles that have them."""
    from acc_ray.config.project import Project

    project = Project.load()
    rows = [
        {"name": server.name, "server": server.url or shlex.join(server.command), "roles": _users(project, server.name)}
        for server in map(project.mcps.read, project.mcps.names())
    ]
    say_rows("MCP servers", rows, as_json, "There are no MCP servers. Add one with `acc mcp add`.")


def test(name: str, as_json: AsJson = False) -> None:
    """Connect to a server, and list its tools as the gate will see them."""
    from acc_ray.config.project import Project

    project = Project.load()
    say_rows(f"Tools of {name}", _tools(project, project.mcps.read(name)), as_json, "It offers no tools.")


def remove(name: str) -> None:
    """Delete a server's file."""
    from acc_ray.config.project import Project

    project = Project.load()
    users = _users(project, name)
    say(f"Removed {project.mcps.remove(name)}.")
    if users:
        note(f"Take it out of {', '.join(users)} too. Running agents keep it until `acc up`.")


def _tools(project: "Project", server: "McpServer") -> list[dict[str, object]]:
    from acc_ray.tools.pinning import discover, placed_server

    return [
        {"tool": t.name, "effect": t.effect, "risk": t.risk, "untrusted": t.untrusted_output, "says": t.description}
        for t in discover(placed_server(server, project.folder))
    ]


def _users(project: "Project", server: str) -> list[str]:
    return [name for name in project.role_names() if server in project.role(name).mcps]
