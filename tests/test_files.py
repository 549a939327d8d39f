"""The file tools, and the checkpoints before their edits."""

import json
import os
import sys

import pytest
from helpers import cli, on_disk, sql, use, waiting, write

import acc_ray as acc
from acc_ray.config.project import Project
from acc_ray.testing import call
from acc_ray.tools.builtin.catalog import FILE_TOOLS


@pytest.fixture
def team(start, workspace):
    write(workspace / "notes/a.md", "\ufeffone\r\ntwo\r\nthree\r\n")
    write(workspace / "b.txt", "two and a half\n")
    write(workspace / "c.bin", b"\0two")
    return start(*FILE_TOOLS)


@pytest.mark.parametrize(
    ("tool", "args", "result"),
    [
        ("fs_read", {"path": "./notes//a.md"}, "one\r\ntwo\r\nthree\r\n"),
        ("read_text_head", {"path": "notes/a.md", "lines": "1"}, "one\r\n"),
        ("read_text_tail", {"path": "notes/a.md", "lines": 1}, "three\r\n"),
        ("ls_dir", {}, "b.txt\nc.bin\nnotes/"),
        ("find_files", {"pattern": "**/*.txt"}, "b.txt"),
        ("find_files", {"pattern": "*.{md,txt}"}, "b.txt\nnotes/a.md"),
        ("find_files", {"pattern": "a.*"}, "notes/a.md"),
        ("grep_text", {"pattern": "^two$", "path": "notes"}, "notes/a.md:2: two"),
        (
            "grep_text",
            {"pattern": "half"},
            "b.txt:1: two and a half\n[Not searched, as binary, too large or unreadable: 1 of the files.]",
        ),
        ("fs_read", {"path": "c.bin"}, "Error: c.bin: it is not UTF-8 text."),
        ("fs_read", {"path": "x/y"}, "Error: x/y: No such file or directory."),
        ("fs_read", {"path": "notes"}, "Error: notes: it is not a plain file."),
        (
            "fs_edit",
            {"path": "b.txt", "old": "a", "new": ""},
            "Error: b.txt: `old` stands in it 3 times. Quote a passage that stands there once.",
        ),
    ],
)
def test_reading_and_searching(team, model, tool, args, result):
    assert use(team, model, tool, **args).result == result


def test_a_pattern_cannot_hang_the_agent(team, model, workspace):
    write(workspace / "long.txt", "a" * 100_000 + "!")
    assert use(team, model, "grep_text", pattern="(a+)+$", path="long.txt").result == "No line matches."
    assert "not an RE2 pattern" in use(team, model, "grep_text", pattern="(").result


def test_no_path_and_no_link_leads_out(team, model, workspace, tmp_path):
    outside = write(tmp_path / "outside/secret.txt", "private")
    (workspace / "file").symlink_to(outside)
    (workspace / "folder").symlink_to(outside.parent)
    os.mkfifo(workspace / "pipe")
    for path in ("../outside/secret.txt", str(outside), "file", "folder/secret.txt", "folder/new", "pipe", "a\0"):
        for tool, more in (("fs_read", {}), ("fs_write", {"content": "x"}), ("ls_dir", {})):
            assert use(team, model, tool, path=path, **more).status in ("error", "invalid"), (tool, path)
    assert "secret" not in use(team, model, "grep_text", pattern="private").result
    assert ([*outside.parent.iterdir()], outside.read_text()) == ([outside], "private")
    assert "Git" in use(team, model, "fs_write", path=".git/hooks/pre-commit", content="x").result


def test_a_rule_sees_one_spelling_of_a_path(start, model, workspace):
    team = start("fs_write", rules=[acc.Rule("keep", when={"path": {"prefix": "keep/"}}, then="deny")])
    assert use(team, model, "fs_write", path=".//keep/./a", content="x").status == "denied"


@pytest.mark.parametrize("folder", [".", "home", "home/keys", "roles", "roles/clerk", "mcps", sys.prefix, "lib"])
def test_a_workspace_cannot_reach_the_home_the_project_or_code(home, tmp_path, monkeypatch, folder):
    monkeypatch.syspath_prepend(tmp_path / "lib/tools")
    with pytest.raises(acc.BadInput, match="a folder of its own"):
        acc.start(roles=[acc.Role("clerk", tools=["fs_read"], workspace=folder)], home=home)


def test_nor_can_it_hold_a_module_that_a_tool_imports(start, tmp_path, monkeypatch):
    write("shop_app/__init__.py", "")
    monkeypatch.syspath_prepend(tmp_path)
    __import__("shop_app")
    with pytest.raises(acc.BadInput, match="code runs unsandboxed"):
        start("fs_write", workspace="shop_app")


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"workspace": "workspace/inner"}, "is given by name"),
        ({"workspace": "workspace", "trust_workspace": True}, "trust_workspace for both"),
    ],
)
def test_one_role_cannot_undermine_the_workspace_of_another(model, home, other, message):
    roles = [acc.Role("a", tools="shell_exec", workspace="workspace"), acc.Role("b", tools="fs_read, ls_dir", **other)]
    with pytest.raises(acc.BadInput, match=message):
        acc.testing.start(roles, model, home=home)


def test_a_search_is_right_while_others_edit(team, model):
    model.will(
        [
            call(tool, **args)
            for _ in range(60)
            for tool, args in [("fs_write", {"path": "z", "content": ""}), ("find_files", {"pattern": "b*"})]
        ],
        "Done.",
    )
    assert {each.result for each in team.run("clerk", "go").tool_calls if each.tool == "find_files"} == {"b.txt"}


def test_a_read_only_file_is_not_replaced_and_a_failed_edit_is_not_undone(team, model, workspace):
    (workspace / "b.txt").chmod(0o444)
    model.will(
        [call("fs_write", path=path, content="") for path in ("b.txt", "made")],
        call("fs_edit", path="late", old="a", new=""),
        "Done.",
    )
    result = team.run("clerk", "go")
    assert [each.status for each in result.tool_calls] == ["error", "ok", "error"]
    write(workspace / "late", "mine")
    assert [each.path for each in team.checkpoints.undo(result.task_id)] == ["made"]


def test_an_edit_keeps_line_ends_and_mode_and_can_be_undone_and_redone(team, model, workspace):
    (file := workspace / "notes/a.md").chmod(0o750)
    before = file.read_bytes()
    use(team, model, "fs_edit", path="notes/a.md", old="one\ntwo", new="1\n2")
    after = "\ufeff1\r\n2\r\nthree\r\n".encode()
    assert (file.read_bytes(), file.stat().st_mode & 0o777) == (after, 0o750)
    (saved,) = team.checkpoints.list()
    file.unlink()
    gone = team.checkpoints.restore(saved.id)
    assert (file.read_bytes(), file.stat().st_mode & 0o777) == (before, 0o750)
    team.checkpoints.restore(gone.id)
    assert (file.exists(), team.verify().ok) == (False, True)


def test_edits_of_one_reply_each_save_what_they_replace(team, model, workspace):
    model.will([call("fs_write", path=path, content=text) for path in ("b.txt", "new/c") for text in "12"], "Done.")
    task_id = team.run("clerk", "go").task_id
    saved = team.checkpoints.list(task_id)
    assert [team.checkpoints.content(each.id) for each in saved] == [b"two and a half\n", b"1", None, b"1"]
    team.checkpoints.undo(task_id)
    assert ((workspace / "b.txt").read_text(), (workspace / "new/c").exists()) == ("two and a half\n", False)


def test_a_users_own_edit_is_checkpointed_too(start, model, workspace):
    @acc.tool(effect="edit", edits="name")
    def shout(ctx: acc.Context, name: str) -> None:
        (file := ctx.workspace / name).write_text(file.read_text().upper())

    write(workspace / "a", "quiet")
    team = start(shout)
    assert [use(team, model, "shout", name=name).status for name in ("a", "../a")] == ["ok", "error"]
    assert [team.checkpoints.content(each.id) for each in team.checkpoints.list()] == [b"quiet"]


def test_the_command_line_shows_restores_and_prunes(team, model, workspace, home):
    def checkpoints(*words, **options):
        return cli("checkpoints", *words, "--home", home, **options)

    model.will(call("fs_write", path="b.txt", content="new\n"), call("fs_write", path="d", content=""), "Done.")
    asked = waiting(team, mode="ASK_PERMISSIONS")
    team.approve(asked.decisions[0], by="alice")
    with pytest.raises(acc.TaskWaiting):
        list(asked.task.stream())
    (saved,) = json.loads(checkpoints("list", "--json").stdout)
    assert (saved["task_id"], saved["decision"], saved["approved_by"]) == (
        asked.task.id,
        asked.decisions[0].id,
        "alice",
    )
    assert "-two and a half\n+new" in checkpoints("show", saved["id"]).stdout
    assert b"two and a half" not in on_disk(home)

    assert "Pruned 0" in checkpoints("prune", "--older-than", 0).stdout  # its task is open
    asked.task.cancel()
    checkpoints("restore", saved["id"])
    assert (workspace / "b.txt").read_text() == "two and a half\n"
    assert "Pruned 0" in checkpoints("prune").stdout
    assert "Pruned 2" in checkpoints("prune", "--older-than", 0).stdout
    assert "pruned" in checkpoints("restore", saved["id"], code=2).stderr
    assert (sql(home, "SELECT * FROM artifacts"), team.verify().ok) == ([], True)


def test_a_checkpoint_that_went_missing_fails_verification(team, model, home):
    use(team, model, "fs_write", path="b.txt", content="")
    sql(home, "DELETE FROM artifacts")
    assert team.verify().first_bad == team.checkpoints.list()[0].id


def test_accs_grants_become_tools():
    write(
        "roles/a/role.yaml",
        "{workspace_access: true, os_basics: true, allowed_skills: [shell_exec, okf], allowed_mcps: [x]}",
    )
    project = Project.load()
    assert {*project.role("a").tools} == {*FILE_TOOLS, "shell_exec"} - {"fs_edit"}
    assert project.unused == ["allowed_skills.okf", "allowed_mcps.x"]
