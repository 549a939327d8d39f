"""What the reporting agents have said since the last reset: a fold over their reports."""

from collections import Counter, deque
from datetime import datetime

from acc_ray.core import events as ev
from acc_ray.core.values import JsonObject

NAMELESS = "Unknown"
KEPT_ACTIVITIES, KEPT_SHELL, KEPT_MESSAGES, KEPT_NOTES = 100, 200, 500, 500


def local_time(at: float) -> str:
    return datetime.fromtimestamp(at).isoformat()


def agent_of(activity: JsonObject) -> str:
    return str(activity.get("metadata", {}).get("agent_name") or NAMELESS)


class Board:
    def __init__(self) -> None:
        self.stop: ev.StopChanged | None = None
        self._clear(0)

    def _clear(self, at: float) -> None:
        self.began = self.touched = at
        self.running: dict[str, JsonObject] = {}
        self.starters: dict[str, str] = {}  # the principal behind each running activity
        self.history: deque[JsonObject] = deque(maxlen=KEPT_ACTIVITIES)  # the newest first, as are the messages
        self.messages: deque[JsonObject] = deque(maxlen=KEPT_MESSAGES)
        self.shell: deque[JsonObject] = deque(maxlen=KEPT_SHELL)
        self.notes: deque[JsonObject] = deque(maxlen=KEPT_NOTES)
        self.todos: list[JsonObject] = []
        self.agents: dict[str, JsonObject] = {}
        self.owners: dict[str, str] = {}  # a name belongs to the first principal that uses it
        self.tokens = Counter[str]()
        self.primary: str | None = None
        self.last: str | None = None
        self.nudge: JsonObject | None = None

    def apply(self, at: float, event: ev.Reported | ev.StopChanged) -> None:
        if isinstance(event, ev.StopChanged):
            self.stop = event if event.stopped else None
        else:
            self.began, self.touched = self.began or at, at
            self._take(at, event.principal, event.what, {**event.data})
        for id in [*self.running] if self.stop else ():
            self._finish(at, id, "cancelled", {})

    def _take(self, at: float, principal: str, what: str, data: JsonObject) -> None:
        now = local_time(at)
        match what:
            case "started":
                self.last = self._seen(principal, agent_of(data), at)
                self.primary = self.primary or self.last
                self.tokens[self.last] += data["tokens_in"]
                self.running[data["id"]] = data | {"status": "running", "started": now, "started_ts": at}
                self.starters[data["id"]] = principal
            case "completed" if data["id"] in self.running:
                self._finish(at, data["id"], "error" if data["error"] else "completed", data)
            case "cancelled" if data["id"] in self.running:
                self._finish(at, data["id"], "cancelled", {})
            case "nudged":
                self.nudge = data | {"from": "human", "timestamp": now}
            case "acknowledged":
                self.nudge = None
            case "todos":
                self.todos = [{"created": now} | todo for todo in data["todos"]]
            case "todo":
                known = [todo | data if todo["id"] == data["id"] else todo for todo in self.todos]
                self.todos = known if any(t["id"] == data["id"] for t in known) else [*known, {"created": now} | data]
            case "note":
                self.notes.append(data | {"timestamp": now})
            case "shell":
                self.shell.append(data | {"timestamp": now})
            case "registered":
                first = self.agents.get(data["name"]) or {"registered_at": now, "status": "online"}
                self.agents[data["name"]] = first | data
                self._seen(principal, data["name"], at)
            case "unregistered":
                self.agents.pop(data["name"], None)
            case "message":
                self._seen(principal, data["from_agent"], at)
                self.messages.appendleft(data | {"created_at": now, "expires_at": local_time(at + data["ttl"])})
            case "reset":
                self._clear(at)

    def _seen(self, principal: str, name: str, at: float) -> str:
        if name != NAMELESS:
            self.owners.setdefault(name, principal)
        if name in self.agents:
            self.agents[name]["last_seen"] = local_time(at)
        return name

    def _finish(self, at: float, id: str, status: str, outcome: JsonObject) -> None:
        activity, _ = self.running.pop(id), self.starters.pop(id)
        took = {
            "status": status,
            "completed": local_time(at),
            "duration_ms": round((at - activity["started_ts"]) * 1000),
        }
        self.history.appendleft(activity | {"result": None, "error": None, "tokens_out": 0} | outcome | took)
        self.tokens[agent_of(activity)] += outcome.get("tokens_out", 0)
