import json
import os
import re
import shutil
import signal
import sqlite3
import subprocess
import sys
import threading
import time
from collections import defaultdict, deque
from contextlib import closing, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

import acc_ray as acc
from acc_ray.core.errors import JournalDamaged, JournalError
from acc_ray.core.models import EMBEDDED_MODEL
from acc_ray.core.prompts import RECALLED
from acc_ray.journal.home import Home
from acc_ray.journal.journal import Journal
from acc_ray.journal.schema import TABLES
from acc_ray.models.embedded.files import SOURCE_FILES
from acc_ray.runtime.holder import listens

ROOT = Path(__file__).parent.parent
ACC = str(Path(sys.executable).with_name("acc"))
PNG = b"\x89PNG\r\n\x1a\n and so on"

# Those that the alerts and the dashboard use, with their labels.
METRICS = {
    "acc_tasks_ended_total": {"role", "state"},
    "acc_model_calls_total": {"role"},
    "acc_model_tokens_total": {"role", "type"},
    "acc_tool_calls_total": {"role", "outcome"},
    "acc_reflex_answers_total": {"role"},
    "acc_journal_events_total": set(),
    "acc_task_duration_seconds_bucket": {"role", "le"},
    "acc_tasks_open": {"role", "state", "reason"},
    "acc_decisions_open": {"kind"},
    "acc_decision_oldest_seconds": set(),
    "acc_agents": {"role", "state"},
    "acc_stop_all": set(),
    "acc_journal_up": set(),
    "acc_peer_link_up": {"peer"},
    "acc_trace_backlog_events": set(),
}


def missing(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def program(name, source):
    return shutil.which(name) or missing(f"{name} is not installed. Get it from {source}.")


def certify_loopback():
    words = "req -x509 -newkey rsa:2048 -nodes -keyout key.pem -out cert.pem -subj /CN=x "
    words += "-addext subjectAltName=IP:127.0.0.1"
    subprocess.run([program("openssl", "your distribution"), *words.split()], check=True, capture_output=True)


def source_weights(download=False):
    """The embedded model's files as they are published, with the chat template that other servers need."""
    from huggingface_hub import hf_hub_download

    names = (*SOURCE_FILES, "tokenizer_config.json")
    return [Path(hf_hub_download(EMBEDDED_MODEL, name, local_files_only=not download)) for name in names]


def until(condition, timeout=30):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)
    return value


def stop_and_replay(team):
    """So every test is also one of replay: whatever the gate ruled in it follows from the journal."""
    if team.status().running:
        team.stop(drain=0)
    with suppress(JournalDamaged, JournalError, acc.NotFound):  # damaged on purpose
        assert team.replay().changes == []


def kinds(task):
    return [record.kind for record in task.events()]


def told(model):
    """What the model last heard from its tools."""
    return [message["content"] for message in model.prompts[-1].messages if message["role"] == "tool"]


def recalled(model):
    """What the model was last shown from the memory."""
    shown = (m["content"] for m in model.prompts[-1].messages if (m["content"] or "").startswith(RECALLED))
    return [json.loads(line) for text in shown for line in text.split("\n")[1:]]


def waiting(team, input="go", **options):
    with pytest.raises(acc.TaskWaiting) as caught:
        team.run("clerk", input, **options)
    return caught.value


def ending(team, input="go", **options):
    with pytest.raises(acc.TaskError) as caught:
        team.run("clerk", input, **options)
    return caught.value.result


def use(team, model, tool, /, **arguments):
    """One call of a tool in a task of its own, as the result records it."""
    model.will(acc.testing.call(tool, **arguments), "done")
    result = team.run("clerk", "go")
    return (*result.tool_calls, *result.skipped_calls)[0]


def on_disk(home):
    """Read by another process: closing a file of SQLite's would drop this one's locks on it."""
    files = subprocess.run(["cat", os.devnull, *filter(Path.is_file, home.rglob("*"))], capture_output=True).stdout
    rows = [row for table in TABLES for row in sql(home, f"SELECT * FROM {table}")] if Home.at(home).database else []
    return files + b" ".join(cell if isinstance(cell, bytes) else str(cell).encode() for row in rows for cell in row)


@contextmanager
def serving(command, port, **options):
    """A server's process, once it listens."""
    with subprocess.Popen([*map(str, command)], start_new_session=True, **options) as process:
        try:
            until(lambda: listens(f"127.0.0.1:{port}"), 60)
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def sql(home, statement, *parameters):
    if (place := Home.at(home)).database:
        with closing(Journal(place)) as journal:
            return journal.db.query(statement, parameters)
    with closing(sqlite3.connect(home / "journal.db", isolation_level=None)) as db:
        return db.execute(statement, parameters).fetchall()


def journal_in(home):
    return Journal.open(Home.at(home))


def cli(*words, code=0, **options):
    done = subprocess.run([ACC, *map(str, words)], capture_output=True, text=True, timeout=200, **options)
    assert "Traceback" not in done.stderr, done.stderr
    assert done.returncode == code, done.stdout + done.stderr
    return done


def write(path, text):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return path


def said(prompt):
    return prompt.messages[-1]["content"]


class Cast:
    """A model that follows the script of the role that calls it. A role without one echoes."""

    def __init__(self, scripts):
        self.scripts = defaultdict(lambda: acc.testing.ScriptedModel(said))
        self.scripts |= {name: acc.testing.ScriptedModel(script) for name, script in scripts.items()}

    async def reply(self, prompt, on_text=None):
        return await self.scripts[re.search(r"<(\w+)>", prompt.messages[0]["content"])[1]].reply(prompt, on_text)

    async def close(self):
        pass


def completion(text=None, calls=(), finish="stop"):
    calls = [{"id": f"id-{name}", "function": {"name": name, "arguments": json.dumps(args)}} for name, args in calls]
    return {"choices": [{"message": {"content": text, "tool_calls": calls}, "finish_reason": finish}]}


def by_habit(request):
    """Calls the tool that the input names ("refund {...}"), then repeats its result. Else it echoes."""
    last = request["messages"][-1]
    name, _, args = last["content"].partition(" ")
    if last["role"] == "user" and name in [tool["function"]["name"] for tool in request.get("tools", ())]:
        return completion(calls=[(name, json.loads(args or "{}"))])
    return completion(f"answer: {last['content']}")


class ChatServer(ThreadingHTTPServer):
    """An OpenAI-compatible server. A scripted reply is a body, or a tuple of status, headers and body."""

    request_queue_size = 256

    def __init__(self, host="127.0.0.1", port=0, tls=None):
        super().__init__((host, port), _Handler)
        self.socket = tls.wrap_socket(self.socket, server_side=True) if tls else self.socket
        self.pages, self.paths = {}, []  # for GET
        self.script, self.requests, self.headers, self.times = deque(), [], [], []
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}/v1"
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def model(self, **options):
        return acc.Model("openai_compat", model="m", base_url=self.url, **options)

    def handle_error(self, request, client_address):
        """Clients are killed on purpose."""

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server, request = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        server.requests.append(request)
        server.headers.append(self.headers)
        server.times.append(time.monotonic())
        reply = server.script.popleft() if server.script else by_habit
        self.answer(reply(request) if callable(reply) else reply)

    def do_GET(self):
        self.server.paths.append(self.path)
        self.answer(self.server.pages.get(self.path.partition("?")[0], (404, {}, b"")))

    def answer(self, reply):
        status, headers, body = reply if isinstance(reply, tuple) else (200, {}, reply)
        self.send_response_only(status)
        for name, value in ({"Content-Type": "application/json"} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        for piece in body if isinstance(body, list) else [body]:
            self.wfile.write(piece if isinstance(piece, bytes) else json.dumps(piece).encode())
            time.sleep(0.03 if isinstance(body, list) else 0)

    def log_message(self, *arguments):
        pass
