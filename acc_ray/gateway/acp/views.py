"""The board in ACP's words."""

import re
import time
from collections import Counter
from datetime import timedelta

from acc_ray.client.board import Board, local_time
from acc_ray.core.values import JsonObject

CONTEXT_WINDOW, SESSION_SECONDS, ORPHAN_AFTER, ONLINE_FOR, SLOW_MS = 200_000, 86_400, 300, 60, 30_000


def session(board: Board) -> JsonObject:
    now = time.time()
    began, touched = board.began or now, board.touched or now
    return {
        "session_start": began,
        "last_activity": touched,
        "elapsed_seconds": int(now - began),
        "idle_seconds": int(now - touched),
        "timeout_seconds": SESSION_SECONDS,
        "remaining_seconds": max(round(touched + SESSION_SECONDS - now), 0),
        "is_expired": now > touched + SESSION_SECONDS,
        "expires_at": local_time(touched + SESSION_SECONDS),
    }


def tokens(board: Board) -> JsonObject:
    """Of the primary agent, whose context window it is."""
    used = board.tokens[board.primary or ""]
    left = {"tokens_remaining": max(CONTEXT_WINDOW - used, 0), "tokens_percent": round(100 * used / CONTEXT_WINDOW, 2)}
    return {"session_tokens": used, "context_window": CONTEXT_WINDOW} | left


def stop(board: Board) -> JsonObject:
    return {"stop_flag": bool(board.stop), "stop_reason": board.stop.reason if board.stop else None}


def who(board: Board) -> JsonObject:
    names = {"primary_agent": board.primary, "last_agent": board.last, "agent_tokens": {**board.tokens}}
    return names | {"session": session(board)}


def orphans(board: Board) -> JsonObject | None:
    ages = ((each, time.time() - each["started_ts"]) for each in board.running.values())
    tasks = [
        {key: each[key] for key in ("id", "action", "target")} | {"duration": int(age)}
        for each, age in ages
        if age > ORPHAN_AFTER
    ]
    return {"count": len(tasks), "tasks": tasks} if tasks else None


def agent(board: Board, name: str) -> JsonObject:
    is_online = board.agents[name]["last_seen"] > local_time(time.time() - ONLINE_FOR)
    facts = {"tokens_used": board.tokens[name], "online": is_online, "status": "online" if is_online else "offline"}
    return board.agents[name] | facts


def status(board: Board) -> JsonObject:
    used = tokens(board)
    return (stop(board) | used | who(board)) | {
        "running_count": len(board.running),
        "running": [*board.running.values()],
        "startup_tokens": 0,
        "activity_tokens": used["session_tokens"],
        "overflow_warning": "The context window is over 90% full." if used["tokens_percent"] > 90 else None,
        "other_agents_tokens": board.tokens.total() - used["session_tokens"],
        "tunnel_url": None,
        "nudge": board.nudge,
        "orphan_warning": orphans(board),
        "errors": [],
        "agents": {name: agent(board, name) for name in board.agents},
    }


def unexpired(board: Board) -> list[JsonObject]:
    now = local_time(time.time())
    return [message for message in board.messages if message["expires_at"] > now]


def hints(board: Board, target: str, name: str) -> JsonObject:
    same = [each for each in board.history if target and each["target"] == target]
    changes, errors = (
        sum(each["action"] in ("WRITE", "EDIT") for each in same),
        [e["error"] for e in same if e["error"]],
    )
    repeats = sum(bool(target) and each["target"] == target for each in [*board.history][:10])
    related = (todo for todo in board.todos if target and target.rpartition("/")[2].lower() in todo["content"].lower())
    found: JsonObject = {
        "modified_this_session": changes > 0,
        "modification_count": changes,
        "last_action": same[0]["action"] if same else None,
        "recent_errors": len(errors),
        "last_error": errors[0] if errors else None,
        "related_todos": [{key: todo[key] for key in ("id", "content", "status")} for todo in related],
        "loop_detected": repeats >= 3,
        "loop_count": repeats if repeats >= 3 else 0,
        "suggestion": f"{repeats} of the last 10 activities had this target. Try another way."
        if repeats >= 3
        else None,
        "active_todos": sum(todo["status"] != "completed" for todo in board.todos),
    }
    if mail := [message for message in unexpired(board) if message["to_agent"] == name and name in board.owners]:
        preview = {"from": mail[0]["from_agent"], "action": mail[0]["action"], "msg_id": mail[0]["id"]}
        senders = sorted({message["from_agent"] for message in mail})
        found["a2a"] = {"pending_count": len(mail), "senders": senders, "preview": preview}
    return found


def summary(board: Board) -> JsonObject:
    seconds = session(board)["elapsed_seconds"]
    overview = stop(board) | {
        "duration": str(timedelta(seconds=seconds)),
        "duration_seconds": seconds,
        "total_activities": len(board.history),
        "activity_breakdown": Counter(each["action"] for each in board.history),
        "currently_running": len(board.running),
        "primary_agent": board.primary,
    }
    files = {
        key: sorted({each["target"] for each in board.history if each["action"] == action})
        for key, action in (("files_read", "READ"), ("files_written", "WRITE"), ("files_edited", "EDIT"))
    }
    lists = {"ai_notes": [*board.notes], "todos": board.todos, "recent_activities": [*board.history][:20]}
    return {"session_overview": overview, "token_usage": tokens(board), "file_interactions": files} | lists


def as_markdown(board: Board) -> str:
    found = summary(board)
    sections = {
        "Session": [f"{key}: {value}" for key, value in (found["session_overview"] | found["token_usage"]).items()],
        "Notes": [f"{note['category']}: {note['content']}" for note in board.notes],
        "Todos": [f"{todo['status']}: {todo['content']}" for todo in board.todos],
        "Recent activities": [f"{e['action']} {e['target']}: {e['status']}" for e in found["recent_activities"]],
    }
    lines = ["# Session summary"]
    for title, items in sections.items():
        lines += [
            "",
            f"## {title}",
            "",
            *("- " + re.sub(r"[\\`*\[\]<>&#!|~]", r"\\\g<0>", " ".join(i.split())) for i in items),
        ]
    return "\n".join(lines) + "\n"


def durations(board: Board) -> JsonObject:
    by_action: dict[str, list[int]] = {}
    for each in board.history:
        by_action.setdefault(each["action"], []).append(each["duration_ms"])
    total = sum(map(sum, by_action.values()))
    return {
        "by_action": {
            action: {"count": len(ms), "total_ms": sum(ms), "average_ms": (mean := sum(ms) // len(ms))}
            | {
                "average_str": f"{mean}ms" if mean < 1000 else f"{mean / 1000:.1f}s",
                "min_ms": min(ms),
                "max_ms": max(ms),
            }
            for action, ms in by_action.items()
        },
        "slow_activities": [each for each in board.history if each["duration_ms"] > SLOW_MS],
        "total_duration_ms": total,
        "activities_with_duration": len(board.history),
        "average_duration_ms": total // max(len(board.history), 1),
        "slow_threshold_ms": SLOW_MS,
        "trend": [{key: each[key] for key in ("action", "duration_ms", "completed")} for each in [*board.history][:20]],
    }
