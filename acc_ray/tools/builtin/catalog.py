"""Which built-in tools there are, and what each declares to the gate."""

from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING, Any

from acc_ray.core.roles import PinnedRole, Role, ToolSpec
from acc_ray.tools.builtin.a2a import a2a_tool
from acc_ray.tools.tool import AnyTool, Tool
from acc_ray.tools.workspace import Workspace

if TYPE_CHECKING:
    from acc_ray.tools.builtin.documents import Shelves

READERS = ("ls_dir", "stat_path", "read_text_head", "read_text_tail", "grep_text", "find_files")
EDITORS = ("fs_write", "fs_edit")
FILE_TOOLS = ("fs_read", *EDITORS, *READERS)
COMMANDS = ("shell_exec", "python_exec")
FETCH = "http_fetch"
DOCUMENTS = ("doc_ingest", "doc_retrieve")
NEED_WORKSPACE = (*FILE_TOOLS, "doc_ingest")
HANDOFF = ("workspace_remember", "workspace_recall", "workspace_note_append", "workspace_list_outputs")
BUILTINS = (*FILE_TOOLS, *COMMANDS, FETCH, *DOCUMENTS, *HANDOFF)


def is_command(tool: ToolSpec | None) -> bool:
    return tool is not None and tool.name in COMMANDS and tool.is_builtin


def runs_commands(role: PinnedRole) -> bool:
    return any(map(is_command, role.tools))


def builtin_tools(
    role: Role | PinnedRole, names: Collection[str], shelves: "Shelves | None" = None
) -> dict[str, AnyTool]:
    """Bound to the role's workspace, sandbox and destinations. Only what is named is imported."""
    root = Path(role.workspace) if role.workspace else None
    taints = root is not None and not role.trust_workspace
    declared: list[tuple[object, str, dict[str, Any]]] = []
    if wanted := [name for name in names if name in FILE_TOOLS]:
        from acc_ray.tools.builtin.files import Files

        assert root
        files = Files(Workspace(root), role.pii.kinds if role.pii.input == "redact" else ())
        for name in wanted:
            edit = {"effect": "edit", "edits": "path", "idempotent": name == "fs_write"}
            read = {"effect": "read", "untrusted_output": taints and name != "stat_path"}
            declared.append((files, name, edit if name in EDITORS else read))
    if wanted := [name for name in names if name in COMMANDS]:
        from acc_ray.tools.builtin.commands import Commands

        commands = Commands(root, role.sandbox)
        options = {"effect": "write", "risk": "medium", "untrusted_output": taints}
        options["timeout"] = role.sandbox.seconds + 60  # the sandbox stops it first, and then the outcome is known
        where = "It runs in the workspace." if root else "No file that it writes is kept."
        for name in wanted:
            declared.append((commands, name, options | {"description": f"{getattr(commands, name).__doc__} {where}"}))
    if FETCH in names:
        from acc_ray.tools.builtin.fetch import Fetch

        options = {"effect": "read", "destination": "url", "untrusted_output": True}
        declared.append((Fetch(role.destinations), FETCH, options))
    if wanted := [name for name in names if name in DOCUMENTS]:
        from acc_ray.tools.builtin.documents import Documents

        documents = Documents(role.name, Workspace(root) if root else None, shelves)
        kinds = {
            "doc_ingest": {"effect": "edit", "idempotent": True},
            "doc_retrieve": {"effect": "read", "untrusted_output": True},
        }
        declared += [(documents, name, kinds[name]) for name in wanted]
    if wanted := [name for name in names if name in HANDOFF]:
        from acc_ray.tools.builtin import handoff

        declared += [(handoff, name, handoff.DECLARED[getattr(handoff, name)]) for name in wanted]
    elsewhere = {tool.spec.name: tool for tool in map(a2a_tool, role.a2a)}
    return {name: Tool(getattr(owner, name), **options) for owner, name, options in declared} | elsewhere
