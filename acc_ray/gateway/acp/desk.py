"""ACP's operations, for one caller. REST and JSON-RPC both end here."""

import asyncio
import secrets
import time
from collections.abc import Sized

from acc_ray.client.board import Board, agent_of
from acc_ray.client.collective import Collective
from acc_ray.client.reports import Reports
from acc_ray.core.access import Caller
from acc_ray.core.errors import Conflict, Forbidden, NotFound, OverLimit
from acc_ray.core.values import JsonObject, checked_name
from acc_ray.gateway.acp import bodies, views

CHARS_PER_TOKEN, MAX_RUNNING, MAX_AGENTS, MAX_KEPT_CHARS = 3.5, 1000, 1000, 2000


class Stopped(Forbidden):
    pass


class Desk:
    def __init__(self, team: Collective, reports: Reports[Board], caller: Caller) -> None:
        caller.need("reporter")
        self._team, self._reports, self._caller = team, reports, caller
        self.board = reports.now()

    async def start(self, given: bodies.Start) -> JsonObject:
        if self.board.stop:
            raise Stopped("Stop requested")
        name = self._as(agent_of({"metadata": given.metadata}))
        if self._is_mine(given.complete_id):
            outcome = {"result": given.result, "error": given.error, "content_size": given.complete_content_size}
            await self.complete(bodies.Complete.model_validate(outcome | {"activity_id": given.complete_id}))
        _check_room(self.board.running, MAX_RUNNING, "running activities")
        size = len(given.action + given.target + given.details) + given.content_size
        activity = {"id": _new_id(), "action": given.action, "priority": given.priority, "metadata": given.metadata}
        texts = {"target": given.target[:MAX_KEPT_CHARS], "details": given.details[:MAX_KEPT_CHARS]}
        board = await self._add("started", activity | texts | {"tokens_in": int(size / CHARS_PER_TOKEN)})
        return views.tokens(board) | {
            "activity_id": activity["id"],
            "stop_flag": bool(board.stop),
            "session": views.session(board),
            "running_count": len(board.running),
            "hints": views.hints(board, given.target, name),
            "nudge": board.nudge if name == board.primary else None,
            "orphan_warning": views.orphans(board),
        }

    async def complete(self, given: bodies.Complete) -> JsonObject:
        if not self._is_mine(id := given.activity_id):
            raise NotFound(f"No activity {id!r} of yours is running.")
        out = int(len(given.result + given.error) / CHARS_PER_TOKEN) + int(given.content_size / CHARS_PER_TOKEN)
        outcome = {"result": given.result[:500] or None, "error": given.error[:200] or None, "tokens_out": out}
        board = await self._add("completed", outcome | {"id": id})
        activity = self.activity(id)
        hints = views.hints(board, activity["target"], agent_of(activity))
        return {"activity": activity, "session_tokens": views.tokens(board)["session_tokens"], "hints": hints}

    async def batch(self, given: bodies.Batch) -> JsonObject:
        results = []
        for each in given.operations:
            try:
                if each.get("type") == "complete":
                    done = await self.complete(bodies.Complete.model_validate(each))
                    done["activity_id"] = done["activity"]["id"]
                elif each.get("type") == "start":
                    done = await self.start(bodies.Start.model_validate(each))
                else:
                    raise ValueError("An operation's type is start or complete.")
                results.append({"success": True, "operation": each["type"], "activity_id": done["activity_id"]})
            except (ValueError, Forbidden, OverLimit) as error:
                results.append({"success": False, "operation": each.get("type"), "error": str(error)[:500]})
        return {"results": results, "count": len(results)} | views.tokens(self.board)

    async def cancel(self, id: str) -> None:
        if self.activity(id)["status"] != "running" or not self._is_mine(id):
            raise Conflict(f"No activity {id!r} of yours is running.")
        await self._add("cancelled", {"id": id})

    def activity(self, id: str) -> JsonObject:
        if found := self.board.running.get(id) or next((e for e in self.board.history if e["id"] == id), None):
            return found
        raise NotFound(f"There is no activity {id!r:.80}.")

    async def stop(self, given: bodies.Stop) -> JsonObject:
        await asyncio.to_thread(self._team.stop_all, given.reason, by=self._caller.principal)
        return {"message": "STOP ALL is in force.", "reason": given.reason}

    async def resume(self, _: bodies.Empty) -> JsonObject:
        self._caller.need("operator")
        await asyncio.to_thread(self._team.resume, by=self._caller.principal)
        return {"message": "STOP ALL is lifted."}

    async def reset(self, _: bodies.Empty) -> JsonObject:
        self._caller.need("operator")
        board = self.board
        lists: dict[str, Sized] = {"history": board.history, "shell": board.shell, "todos": board.todos}
        lists |= {"agents": board.agents, "a2a": board.messages}
        stats = {f"{name}_cleared": len(items) for name, items in lists.items()} | {
            "tokens_reset": board.tokens.total()
        }
        await self._add("reset", {})
        return {"message": "A new session has begun. The journal keeps the last one.", "stats": stats}

    async def refresh(self, _: bodies.Empty) -> JsonObject:
        return {"session": views.session(await self._add("refreshed", {}))}

    async def nudge(self, given: bodies.Nudge) -> JsonObject:
        self._caller.need("operator")
        return {"message": "The nudge is queued.", "nudge": (await self._add("nudged", given.model_dump())).nudge}

    async def acknowledge(self, _: bodies.Empty) -> JsonObject:
        self._as(self.board.primary or "")
        await self._add("acknowledged", {})
        return {"message": "The nudge is acknowledged."}

    async def set_todos(self, given: bodies.Todos) -> JsonObject:
        todos = [todo.model_dump() | {"id": todo.id or _new_id()} for todo in given.todos]
        return {"todos": (await self._add("todos", {"todos": todos})).todos}

    async def add_todo(self, given: bodies.OneTodo) -> JsonObject:
        _check_room(self.board.todos, bodies.MAX_TODOS, "todos")
        await self._add("todo", given.todo.model_dump() | {"id": (id := given.todo.id or _new_id())})
        return {"todo": self._todo(id)}

    async def toggle_todo(self, given: bodies.ById) -> JsonObject:
        status = "pending" if (todo := self._todo(given.id))["status"] == "completed" else "completed"
        await self._add("todo", todo | {"status": status})
        return {"todo": self._todo(given.id)}

    async def clear_todos(self, _: bodies.Empty) -> JsonObject:
        """The completed ones."""
        left = [todo for todo in self.board.todos if todo["status"] != "completed"]
        return {"todos": (await self._add("todos", {"todos": left})).todos}

    async def add_note(self, given: bodies.Note) -> JsonObject:
        board = await self._add("note", given.model_dump() | {"id": (id := _new_id())})
        return {"note": next(note for note in reversed(board.notes) if note["id"] == id)}

    async def add_shell(self, given: bodies.Shell) -> JsonObject:
        metadata = given.metadata or given.model_dump(include={"agent_name", "tool"}, exclude_defaults=True)
        self._as(agent_of({"metadata": metadata}))
        entry = given.model_dump(include={"command", "status", "output_preview"}) | {"id": (id := _new_id())}
        board = await self._add("shell", entry | ({"metadata": metadata} if metadata else {}))
        return {"entry": next(each for each in reversed(board.shell) if each["id"] == id)}

    def agents(self) -> JsonObject:
        found = [views.agent(self.board, name) for name in self.board.agents]
        return {"agents": found, "count": len(found), "primary_agent": self.board.primary}

    def agent(self, name: str) -> JsonObject:
        if name not in self.board.agents:
            raise NotFound(f"No agent {name!r:.80} is registered.")
        return {"agent": views.agent(self.board, name)}

    async def register(self, given: bodies.Registration) -> JsonObject:
        name = self._as(given.agent_name)
        await self._add("registered", given.model_dump(exclude={"agent_name"}) | {"name": name})
        return self.agent(name) | {"message": f"{name} is registered."}

    async def unregister(self, given: bodies.Named) -> JsonObject:
        self.agent(self._as(given.agent_name))
        await self._add("unregistered", {"name": given.agent_name})
        return {"message": f"{given.agent_name} is unregistered."}

    async def send(self, given: bodies.Message) -> JsonObject:
        name, id = self._as(given.from_agent), _new_id()
        await self._add("message", given.model_dump() | {"id": id})
        activity = {"id": id, "action": "A2A", "target": f"{name} → {given.to_agent}", "priority": given.priority}
        await self._add("started", activity | {"details": given.type, "tokens_in": 0, "metadata": {"agent_name": name}})
        board = await self._add("completed", {"id": id, "error": None})
        return {"message_id": id, "hints": views.hints(board, "", name)}

    async def messages(self, given: bodies.Filter) -> JsonObject:
        """A caller reads those from and to its own agents."""
        wanted = {"to_agent": given.to, "from_agent": given.sender, "type": given.type}
        found = [
            message
            for message in views.unexpired(self.board)
            if all(value in ("", message[key]) for key, value in wanted.items())
            and (self._owns(message["to_agent"]) or self._owns(message["from_agent"]))
        ]
        return {"messages": found, "count": len(found)}

    def _todo(self, id: str) -> JsonObject:
        if (todo := next((todo for todo in self.board.todos if todo["id"] == id), None)) is None:
            raise NotFound(f"There is no todo {id!r}.")
        return todo

    def _owns(self, name: str) -> bool:
        return self._caller.is_operator or self.board.owners.get(name) == self._caller.principal

    def _as(self, name: str) -> str:
        if name in self.board.owners and not self._owns(name):
            raise Forbidden(f"The name {name!r} is another token's agent. Use another, or that token.")
        if name and name not in self.board.owners:
            _check_room(self.board.owners, MAX_AGENTS, "agents' names")
            checked_name("agent's name", name)
        return name

    def _is_mine(self, id: str) -> bool:
        return id in self.board.starters and (
            self._caller.is_operator or self.board.starters[id] == self._caller.principal
        )

    async def _add(self, what: str, data: JsonObject) -> Board:
        self.board = await self._reports.add(self._caller.principal, what, data)
        return self.board


def _new_id() -> str:
    return f"{time.strftime('%H%M%S')}-{secrets.token_hex(5)}"


def _check_room(items: Sized, most: int, what: str) -> None:
    if len(items) >= most:
        raise OverLimit(f"There are {most:,} {what}, which is the limit. Finish some, or have an operator reset.")
