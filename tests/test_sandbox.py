"""What sandboxed code can and cannot do, through the tools that run it."""

import os
from pathlib import Path

import psutil
import pytest
from helpers import until, use, write

import acc_ray as acc
from acc_ray.runtime import desk
from acc_ray.testing import call
from acc_ray.tools.sandbox import run, syscalls

pytestmark = pytest.mark.usefixtures("sandbox")


@pytest.fixture(params=["this kernel's Landlock", "the first Landlock"])
def team(request, start, workspace, monkeypatch):
    if request.param == "the first Landlock":
        monkeypatch.setattr(run, "landlock_abi", lambda: 1)
    return start("shell_exec", "python_exec", workspace=workspace)


@pytest.fixture
def limited(start, model):
    return lambda command, **limits: use(start("shell_exec", sandbox=limits), model, "shell_exec", command=command)


def running(marker):
    return [p for p in psutil.process_iter(["cmdline"]) if marker in (p.info["cmdline"] or ())]


def test_everyday_work_runs(team, model, workspace):
    command = """set -e; echo 'echo hi' > a; chmod +x a; touch a; cp -p a b; sed -i s/hi/ho/ b; tar cf t b
        rm b; tar xf t
        timeout 0.1 sleep 5 || echo late; sleep 5 & kill $!; ./b | sort > /dev/stderr
        echo 'print(1)' > sitecustomize.py"""
    assert use(team, model, "shell_exec", command=command).result == "late\nho\n"
    code = "import asyncio, numpy, tempfile; tempfile.mkstemp(); print(asyncio.run(asyncio.sleep(0, 2)))"
    assert use(team, model, "python_exec", code=code).result == "2\n"
    assert use(team, model, "shell_exec", command="echo no; exit 3").result == "Error: Exit code 3.\nno"


ESCAPES = """
open(home + "/keys/arbiter.key", "rb")
os.listdir(home)
open("link").read()
open(f"/proc/{agent}/environ")
open(f"/proc/{os.getppid()}/environ")
open(outside, "w")
open("link", "a")
open("folder/new", "w")
open("../new", "w")
open("/dev/shm/acc-test", "w")
os.open(shared, os.O_RDONLY | os.O_TRUNC)
os.truncate(shared, 0)
os.link(shared, "hard")
os.rename(outside, "mine")
os.remove(outside)
os.chmod(outside, 0o777)
os.chmod("link", 0o777)
os.fchmod(os.open(shared, os.O_RDONLY), 0o777)
os.utime(outside, (0, 0))
os.setxattr(outside, "user.a", b"")
os.open("root", os.O_CREAT, 0o4755)
os.mknod("disk", 0o60600, os.makedev(8, 0))
socket.socket(socket.AF_INET, socket.SOCK_STREAM)
socket.socket(socket.AF_INET6, socket.SOCK_DGRAM)
socket.socket(socket.AF_UNIX)
socket.socketpair(type=socket.SOCK_DGRAM)
mmap.mmap(-1, 4096)
os.kill(agent, 0)
os.kill(os.getppid(), 0)
os.killpg(os.getpgid(agent), 0)
fcntl.fcntl(1, fcntl.F_SETOWN, agent)
resource.prlimit(agent, resource.RLIMIT_CORE)
resource.setrlimit(resource.RLIMIT_DATA, (-1, -1))
"""


def test_nothing_leads_out(start, model, workspace, home, tmp_path, team):
    outside, shared = write(tmp_path / "outside/a", "private"), write(tmp_path / "shared/b", "to read")
    (workspace / "link").symlink_to(outside)
    (workspace / "folder").symlink_to(outside.parent)
    team.stop()
    team = start("python_exec", workspace=workspace, sandbox=acc.Sandbox(read=[shared.parent]))
    before = [path.stat() for path in (outside, outside.parent, shared)]
    code = f"""
import fcntl, mmap, os, resource, socket
home, outside, shared, agent = {str(home)!r}, {str(outside)!r}, {str(shared)!r}, {os.getpid()}
for attempt in {ESCAPES.strip().splitlines()!r}:
    try:
        eval(attempt)
        print("got through:", attempt)
    except (OSError, ValueError):
        pass
print(open(shared).read())
"""
    assert use(team, model, "python_exec", code=code).result == "to read\n"
    after = [path.stat() for path in (outside, outside.parent, shared)]
    assert [status.st_ctime_ns for status in after] == [status.st_ctime_ns for status in before]


def test_no_variable_is_inherited_not_even_a_secret_of_the_role(start, model, monkeypatch):
    monkeypatch.setenv("PARENTS", "own")
    result = use(start("shell_exec", secrets=["PARENTS"]), model, "shell_exec", command="env").result
    assert "PATH=" in result
    assert "PARENTS" not in result


@pytest.mark.parametrize(
    ("command", "limit"),
    [
        ("trap '' TERM; sleep 61.5", {"seconds": 0.3}),
        ("yes 61.5", {"output_bytes": 100}),
        ("f() { sleep 61.5 | f & f; }; f", {"processes": 20}),
        ("python -c 'import os\nwhile os.fork(): pass' 61.5", {"processes": 20}),
        (
            "for n in 1 2 3 4; do python -c 'a = b\"a\" * 40_000_000; input()' 61.5 < <(sleep 9) & done; wait",
            {"memory_mb": 100},
        ),
    ],
)
def test_a_limit_stops_all_of_its_processes(limited, command, limit):
    assert f"limit of {next(iter(limit))}" in limited(command, **limit).result
    assert running("61.5") == []


def test_the_kernel_refuses_one_process_too_much_memory_or_too_large_a_file(limited):
    result = limited("python -c 'bytearray(200 << 20)'; head -c 2000000 /dev/zero > a", memory_mb=100, file_mb=1).result
    assert "MemoryError" in result
    assert "File size limit" in result


def test_forks_that_share_their_memory_are_not_charged_for_it_twice(limited):
    code = "import os, time; a = b'a' * 30_000_000; os.fork(); os.fork(); time.sleep(0.3)"
    assert limited(f'python -c "{code}"', memory_mb=64).status == "ok"


def test_its_own_folder_goes_whatever_it_left_there_and_nothing_else_changes(limited, tmp_path):
    before = (outside := write(tmp_path / "outside", "")).stat()
    deep = 'python -c \'import os\nfor _ in range(1500): os.mkdir("d"); os.chdir("d")\''
    result = limited(f"pwd; mkdir a; ln -s {outside} a/l; chmod 500 a; {deep}")
    assert (result.status, Path(result.result.strip()).exists()) == ("ok", False)
    assert outside.stat().st_ctime_ns == before.st_ctime_ns


def test_a_workspace_that_became_a_link_is_not_entered(start, model, tmp_path):
    team = start("shell_exec", "fs_write", workspace="outer/inner")
    (tmp_path / "outer").rename("moved")
    (tmp_path / "outer").symlink_to("moved")
    assert "has become a link" in use(team, model, "shell_exec", command="touch a").result
    assert "has become a link" in use(team, model, "fs_write", path="a", content="").result


def test_a_command_runs_in_its_place_in_the_reply(start, model, workspace):
    calls = [call("fs_write", path="a", content="1"), call("shell_exec", command="sleep 0.1; echo 2 >> a")]
    model.will([*calls, call("fs_read", path="a")], "Done.")
    team = start("fs_write", "fs_read", "shell_exec", trust_workspace=True)
    assert team.run("clerk", "go").tool_calls[-1].result == "12\n"


def test_a_command_that_waits_for_a_slot_is_held_by_a_stop_and_cancelled_without_doubt(
    start, model, workspace, monkeypatch
):
    monkeypatch.setattr(desk, "COMMANDS_AT_ONCE", 1)
    model.will(*(call("shell_exec", command=f"touch {n}; until [ -e go ]; do sleep 0.01; done") for n in range(3)))
    team = start("shell_exec", workspace=workspace)
    tasks = [team.submit("clerk", "go") for _ in range(3)]
    until(lambda: len(model.prompts) == 3 and (workspace / "0").exists())
    tasks[2].cancel()
    team.stop_all()
    write(workspace / "go", "")
    until(lambda: tasks[1].state == "waiting")
    assert (sorted(path.name for path in workspace.iterdir()), tasks[2].state) == (["0", "go"], "cancelled")


def test_nothing_outlives_the_command(limited):
    assert limited("setsid sleep 62.5 > /dev/null 2>&1 & echo left").result == "left\n"
    assert running("62.5") == []


@pytest.mark.parametrize("victim", ["agent", "warden"])
def test_a_death_mid_command_ends_the_command_and_leaves_doubt(start, model, victim):
    model.will(call("shell_exec", command="sleep 63.5; true"))
    team = start("shell_exec")
    team.submit("clerk", "go")
    (sleeper,) = until(lambda: running("63.5"))
    team.crash() if victim == "agent" else sleeper.parent().parent().kill()
    until(lambda: not running("63.5"))
    assert until(team.decisions)[0].kind == "in_doubt"


def test_with_no_workspace_nothing_is_kept_and_nothing_taints(start, model):
    model.will(call("shell_exec", command="echo a > a; pwd"), call("shell_exec", command="ls"), "Done.")
    first, second = start("shell_exec").run("clerk", "go").tool_calls
    assert (Path(first.result.strip()).exists(), second.result) == (False, "Done, with no output.")


@pytest.mark.parametrize(
    ("module", "name", "broken"),
    [(run, "landlock_abi", lambda: 0), (syscalls, "program", lambda abi: b"no filter")],
    ids=["no Landlock", "seccomp fails"],
)
def test_where_it_cannot_be_enforced_nothing_runs(start, model, workspace, monkeypatch, module, name, broken):
    monkeypatch.setattr(module, name, broken)
    result = use(start("shell_exec", workspace=workspace), model, "shell_exec", command="touch ran").result
    assert ("cannot be enforced" in result, [*workspace.iterdir()]) == (True, [])


def test_it_cannot_be_given_the_home_to_read(start, tmp_path):
    with pytest.raises(acc.BadInput, match=r"narrow sandbox\.read"):
        start("shell_exec", sandbox=acc.Sandbox(read=[tmp_path]))
