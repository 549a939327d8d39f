"""`mcps/<id>/mcp.yaml`: a project's MCP servers, one to a folder."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ruamel.yaml import YAML

from acc_ray.config.files import named_files, read_mapping
from acc_ray.core.errors import BadInput, NotFound, suggest
from acc_ray.core.mcp import McpServer

_ADVICE = """
# Each tool counts as a write whose result is untrusted. To say otherwise:
# tools:
#   search: {effect: read}
"""


@dataclass(frozen=True)
class McpFiles:
    folder: Path

    def names(self) -> list[str]:
        return [*named_files(self.folder, "mcp")]

    def read(self, name: str) -> McpServer:
        written = read_mapping(path := self._path(name))
        try:
            return McpServer(name, **written)
        except BadInput as error:
            raise BadInput(f"{path}: {error}") from None

    def add(self, server: McpServer) -> Path:
        path = self.folder / server.name / "mcp.yaml"
        if server.name in self.names():
            raise BadInput(f"There is an MCP server {server.name!r} already. Edit {path}, or remove it first.")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("w", encoding="utf-8") as file:
                YAML().dump(server.model_dump(mode="json", exclude={"name"}, exclude_defaults=True), file)
                file.write("" if server.tools else _ADVICE)
        except OSError as error:
            raise BadInput(f"{path} cannot be written: {error.strerror}.") from None
        return path

    def remove(self, name: str) -> Path:
        try:
            (path := self._path(name)).unlink()
        except OSError as error:
            raise BadInput(f"{path} cannot be removed: {error.strerror}.") from None
        with suppress(OSError):  # the folder may hold the server's code too
            path.parent.rmdir()
        return path

    def _path(self, name: str) -> Path:
        if name not in (paths := named_files(self.folder, "mcp")):
            raise NotFound(f"There is no MCP server {name!r} in {self.folder}. {suggest(name, paths)}")
        return paths[name]
