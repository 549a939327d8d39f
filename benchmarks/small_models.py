"""How many plain tasks with one tool a model gets right: `small_models.py [BACKEND MODEL BASE_URL]`."""

import json
import sys
import tempfile
import time
from pathlib import Path

import acc_ray as acc

FILES = {"pin.txt": "The PIN is 8302.", "menu.md": "Lunch is soup.", "owner.txt": "Ingrid", "gate.txt": "Gate B27"}
TASKS = [
    ("fs_read", "Read pin.txt. What is the PIN?", "8302"),
    ("fs_read", "What is for lunch, according to menu.md?", "soup"),
    ("fs_read", "Whose name is in owner.txt?", "Ingrid"),
    ("fs_read", "Look in gate.txt and tell me the gate.", "B27"),
    ("order_status", "Where is order A17?", "Leeds"),
    ("order_status", "Has my order Z90 shipped, and where is it?", "Leeds"),
    ("order_status", "Track order K5 for me.", "Leeds"),
    ("order_status", "I need the location of order M33.", "Leeds"),
    ("multiply", "Multiply 37 by 91.", "3367"),
    ("multiply", "What is 12 times 58?", "696"),
    ("multiply", "A box has 24 eggs. How many are in 19 boxes?", "456"),
    ("multiply", "Compute 305 * 7.", "2135"),
]


@acc.tool(effect="read")
def order_status(order: str) -> str:
    """Find out where an order is."""
    return f"Order {order} is in Leeds."


@acc.tool(effect="read")
def multiply(a: int, b: int) -> int:
    """Multiply two numbers."""
    return a * b


def main(backend="embedded", name=None, url=None):
    with tempfile.TemporaryDirectory() as workspace:
        for file, text in FILES.items():
            Path(workspace, file).write_text(text)
        tools = {"fs_read": "fs_read", "order_status": order_status, "multiply": multiply}
        roles = [
            acc.Role(key, tools=[tool], require=[key], workspace=workspace, memory=False) for key, tool in tools.items()
        ]
        with acc.testing.start(roles, acc.Model(backend, model=name, base_url=url, temperature=0)) as team:
            began = time.perf_counter()
            results = [team.map(role, [text], progress=False)[0] for role, text, _ in TASKS]
            seconds = round((time.perf_counter() - began) / len(TASKS), 1)
    wrong = {
        text: [result.reason, result.output, [call.args for call in (*result.tool_calls, *result.skipped_calls)][:1]]
        for (_, text, answer), result in zip(TASKS, results, strict=True)
        if result.state != "completed" or answer not in result.output
    }
    print(json.dumps({"right": len(TASKS) - len(wrong), "of": len(TASKS), "seconds each": seconds, "wrong": wrong}))


if __name__ == "__main__":
    main(*sys.argv[1:])
