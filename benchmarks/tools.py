"""Milliseconds for a whole task with one call of each kind of tool, on real Ray, small and large."""

import json
import os
import subprocess
import sys
import tempfile
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from harness import timed

import acc_ray as acc

ACC = Path(sys.executable).with_name("acc")
MCP = [sys.executable, str(Path(__file__).parents[1] / "tests/mcp_server.py")]
LINE = "Ada wrote to ada@example.org about order 20431 on 2026-05-17, and heard nothing.\n"


@acc.tool(effect="write")
def nothing() -> str:
    """The baseline."""
    return ""


class Server(SimpleHTTPRequestHandler):
    """Serves the workspace, and a model that makes the call which the input spells out."""

    protocol_version, wbufsize = "HTTP/1.1", -1

    def do_POST(self):
        last = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["messages"][-1]
        asked = last["content"][-1]["text"] if isinstance(last["content"], list) else last["content"]
        message = {"content": asked if last["role"] == "user" and asked.startswith("{") else "Done."}
        body = json.dumps({"choices": [{"message": message}]}).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


def fill(workspace):
    for number in range(5000):
        (folder := workspace / f"tree/{number // 100}").mkdir(parents=True, exist_ok=True)
        (folder / f"{number}.txt").write_text(LINE * 120)
    for name, lines in (("small", 10), ("large", 120_000)):
        (workspace / f"{name}.txt").write_text("START\n" + LINE * lines)
        (workspace / f"{name}.html").write_text(f"<div><p>{LINE}<a href=/a>more</a></p></div>" * (lines // 4))


def through_python(team, url):
    def using(tool, **args):
        def work():
            (made,) = team.run("clerk", {"name": tool, "arguments": args}).tool_calls
            assert made.status == "ok", made

        return work

    yield "a tool that does nothing", timed(using("nothing"), 51)
    yield "shell_exec, true", timed(using("shell_exec", command="true"), 51)
    yield "shell_exec, 500 processes", timed(using("shell_exec", command="for n in {1..500}; do /bin/true; done"))
    yield "python_exec, pass", timed(using("python_exec", code="pass"), 21)
    yield "MCP over stdio", timed(using("notes__add", a=1, b=2), 21)
    for size, runs in (("small", 21), ("large", 5)):
        yield f"fs_read, {size}", timed(using("fs_read", path=f"{size}.txt"), runs)
        yield f"fs_edit, {size}", timed(using("fs_edit", path=f"{size}.txt", old="START", new="START"), runs)
        yield f"http_fetch, {size}", timed(using("http_fetch", url=f"{url}/{size}.html"), runs)
    for name, path in (("100", "tree/0"), ("5000", "tree")):
        yield f"grep_text, {name} files", timed(using("grep_text", pattern=r"order \d+7\b", path=path))
    for name, lines in (("1 kB", 12), ("1 MB", 12_000)):
        yield f"redacting, {name}", timed(lambda lines=lines: team.run("discreet", LINE * lines))
    yield "an image of 5 MB", timed(lambda: team.run("clerk", "Look.", images=[b"GIF89a" + os.urandom(5 * 10**6)]))


def through_the_command(team):
    def command(*words):
        return lambda: subprocess.run([ACC, "--home", team.home, *map(str, words)], check=True, capture_output=True)

    yield "run, shell_exec", timed(command("run", "clerk", '{"name": "shell_exec", "arguments": {"command": "true"}}'))
    yield "checkpoints list", timed(command("checkpoints", "list"))
    yield "checkpoints restore, large", timed(command("checkpoints", "restore", team.checkpoints.list()[-1].id))
    yield "secrets scope", timed(command("secrets", "scope"))


def main():
    os.environ["BENCH_TOKEN"] = "a-secret-to-look-for"
    with tempfile.TemporaryDirectory() as name:
        os.chdir(name)
        fill(workspace := Path(name, "workspace"))
        server = ThreadingHTTPServer(("127.0.0.1", 0), lambda *given: Server(*given, directory=workspace))
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        tools = [nothing, "shell_exec", "python_exec", "fs_read", "fs_edit", "grep_text", "http_fetch"]
        roles = [
            acc.Role(
                "clerk",
                tools=tools,
                mcps=[acc.McpServer("notes", command=MCP)],
                destinations=["127.0.0.1"],
                memory=False,
            ),
            acc.Role("discreet", pii="redact", memory=False),
        ]
        with acc.start("tools", roles, acc.Model("openai_compat", model="m", base_url=url), home="home") as team:
            figures = {"python": dict(through_python(team, url)), "command": dict(through_the_command(team))}
    print(json.dumps(figures, indent=2))


if __name__ == "__main__":
    main()
