"""Each feature through Python and through the command line, on a small input and on a large one."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from harness import model_server, timed

import acc_ray as acc

ACC = Path(sys.executable).with_name("acc")


@acc.tool(effect="read")
def lookup(key: str) -> str:
    """Return as many characters as the key says."""
    return "x" * int(key)


def through_python(team):
    chat = team.session("plain")
    yield "run, input of 100 B", timed(lambda: team.run("plain", "x" * 100), 21)
    yield "run, input of 1 MB", timed(lambda: team.run("plain", "x" * 10**6))
    yield "run, tool result of 100 B", timed(lambda: team.run("clerk", "100"), 21)
    yield "run, tool result of 10 MB", timed(lambda: team.run("clerk", "10000000"))
    yield "submit and stream", timed(lambda: list(team.submit("plain", "hello").stream()), 21)
    yield "session, first turns", timed(lambda: chat.run("hello"))
    timed(lambda: chat.run("hello"), 100)
    yield "session, after 100 turns", timed(lambda: chat.run("hello"))
    for rows in (100, 10_000):
        yield f"map, {rows} rows", timed(lambda rows=rows: team.map("clerk", ["100"] * rows, progress=False), 1)


def through_the_command(team, folder):
    def command(*words, text=None):
        words = [ACC, "--home", team.home, *words]
        return lambda: subprocess.run(words, input=text, text=True, check=True, capture_output=True, cwd=folder)

    yield "run, input of 100 B", timed(command("run", "plain", "-", text="x" * 100))
    yield "run, input of 1 MB", timed(command("run", "plain", "-", text="x" * 10**6))
    for rows in (100, 10_000):
        (folder / f"{rows}.csv").write_text("text\n" + "100\n" * rows)
        work = command("map", "clerk", f"{rows}.csv", "--column", "text", "--output", "out.csv")
        yield f"map, {rows} rows", timed(work, 1)
    yield "map, 10000 finished rows again", timed(work, 1)
    for name in ("status", "logs", "verify"):
        yield f"{name}, {team.status().events} events", timed(command(name), 1)


def main():
    with tempfile.TemporaryDirectory() as name, model_server() as url:
        roles = [acc.Role("plain", memory=False), acc.Role("clerk", tools=[lookup], memory=False)]
        model = acc.Model("openai_compat", model="scripted", base_url=url)
        with acc.start("sizes", roles, model, home=Path(name, "home"), config=os.devnull) as team:
            figures = {"python": dict(through_python(team)), "command": dict(through_the_command(team, Path(name)))}
    print(json.dumps(figures, indent=2))


if __name__ == "__main__":
    main()
