"""Each feature through Python, the command line and HTTP, at a usual size and at ten times that, in ms."""

import os
import random
import subprocess
import sys
import tempfile
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx2
from harness import model_server, timed

import acc_ray as acc
from acc_ray.runtime.holder import free_port, listens

ACC = Path(sys.executable).with_name("acc")
TOOLS, ROLES = (20, 200), (20, 200)


@acc.tool(effect="read")
def lookup(key: str) -> str:
    """Return as many characters as the key says."""
    return "x" * int(key)


def prose(words):
    return " ".join("".join(random.choices("etaoinshrdlué", k=random.randint(2, 9))) for _ in range(words))


def many_tools(count):
    def search(query: str, limit: int = 10, exact: bool = False) -> str:
        """Search one of many systems for records."""
        return query

    return [lookup, *(acc.tool(effect="read", name=f"search_{n}")(search) for n in range(count - 1))]


class Ways:
    def __init__(self, team, http):
        self.team, self.http = team, http

    def command(self, *words, text=None):
        subprocess.run([ACC, *words], input=text, text=True, check=True, capture_output=True)

    def chat(self, role, text, **more):
        body = {"model": role, "messages": [{"role": "user", "content": text}]} | more
        self.http.post("/v1/chat/completions", json=body).raise_for_status()

    def task(self, role, text):
        return (
            lambda: self.team.run(role, text),
            lambda: self.command("run", role, "-", text=text),
            lambda: self.chat(role, text),
        )

    def stream(self, words):
        _, command, _ = self.task("plain", text := prose(words))
        return (
            lambda: [*self.team.submit("plain", text).stream()],
            command,
            lambda: self.chat("plain", text, stream=True),
        )

    def session(self, turns):
        id = self.http.post("/v1/sessions", json={"role": "plain"}).json()["id"]
        chat = self.team.session("plain", id, "bench")
        for _ in range(turns):
            chat.run(prose(30))
        return (
            lambda: chat.run(prose(30)),
            lambda: self.command("run", "plain", prose(30), "--session", id, "--principal", "bench"),
            lambda: self.http.post(f"/v1/sessions/{id}/turns", json={"input": prose(30)}).raise_for_status(),
        )

    def batch(self, rows):
        Path("rows.csv").write_text("text\n" + "100\n" * rows)

        def requests():
            with ThreadPoolExecutor(32) as pool:
                [*pool.map(lambda _: self.chat("clerk", "100"), range(rows))]

        words = ["map", "clerk", "rows.csv", "--column", "text", "--output", "out.csv", "--name"]
        return (
            lambda: self.team.map("clerk", ["100"] * rows, progress=False),
            lambda: self.command(*words, uuid.uuid4().hex),
            requests,
        )

    def status(self, roles, model):
        acc.start("sizes", [acc.Role(f"r{n}", purpose=prose(12), memory=False) for n in range(roles)], model)
        return (
            self.team.status,
            lambda: self.command("status"),
            lambda: self.http.get("/console/overview").raise_for_status(),
        )


def measure(ways, model):
    for name, sizes, make, runs in [
        ("A task, by words of input", (1000, 10_000), lambda n: ways.task("plain", prose(n)), 9),
        ("A task, by bytes of tool result", (10**6, 10**7), lambda n: ways.task("clerk", str(n)), 9),
        ("A task, by tools", TOOLS, lambda n: ways.task(f"tools{n}", "100"), 9),
        ("A stream, by words", (500, 5000), ways.stream, 9),
        ("A turn, by earlier turns", (50, 500), ways.session, 5),
        ("A batch, by rows", (1000, 10_000), ways.batch, 1),
        ("Status, by roles", ROLES, lambda n: ways.status(n, model), 5),
    ]:
        small, large = ([timed(way, runs) for way in make(size)] for size in sizes)
        cells = " | ".join(f"{one:,.0f} / {other:,.0f}" for one, other in zip(small, large, strict=True))
        print(f"| {name} | {sizes[0]:,} / {sizes[1]:,} | {cells} |", flush=True)


def main():
    roles = [acc.Role("plain", memory=False), acc.Role("clerk", tools=[lookup], memory=False)]
    roles += [acc.Role(f"tools{count}", tools=many_tools(count), memory=False) for count in TOOLS]
    with tempfile.TemporaryDirectory() as folder, model_server() as url:
        os.chdir(folder)
        os.environ["ACC_HOME"], port = f"{folder}/home", free_port()
        model = acc.Model("openai_compat", model="scripted", base_url=url)
        with (
            acc.start("sizes", roles, model) as team,
            subprocess.Popen([ACC, "serve", "--port", str(port)], stdout=subprocess.DEVNULL) as server,
        ):
            try:
                while not listens(f"127.0.0.1:{port}"):
                    time.sleep(0.1)
                headers = {"Authorization": f"Bearer {team.access.token('bench', 'operator')}"}
                print("| | Sizes | Python | Command | HTTP |\n|---|---|---|---|---|")
                measure(
                    Ways(team, httpx2.Client(base_url=f"http://127.0.0.1:{port}", headers=headers, timeout=60)), model
                )
            finally:
                server.terminate()


if __name__ == "__main__":
    main()
