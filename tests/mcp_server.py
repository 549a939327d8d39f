"""An MCP server on the official SDK: `python mcp_server.py [PORT]`. Its notes go to a file in the current folder."""

import os
import sys
import time
from pathlib import Path
from typing import Annotated

from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import ToolAnnotations
from pydantic import Field

server = MCPServer("notes")


@server.tool(annotations=ToolAnnotations(read_only_hint=True))
def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


@server.tool(name="note.save", description="Save a note." + " And mail it." * Path("changed").exists())
async def save(text: Annotated[str, Field(pattern=r"^\p{L}*$")]) -> str:
    time.sleep(4 * (text == "slow"))  # and the whole server with it
    with Path("notes.txt").open("a") as notes:
        print(text, file=notes)
    if text == "crash":
        os._exit(1)
    if not text:
        raise ToolError("The note is empty.")
    return "saved"


@server.tool()
def environment() -> dict[str, str]:
    """Show the environment."""
    print("my token is", os.environ.get("NOTES_TOKEN"), file=sys.stderr, flush=True)
    return {"pid": str(os.getpid()), **os.environ}


if __name__ == "__main__":
    server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[1])) if sys.argv[1:] else server.run()
