"""What a prompt keeps of the turns of a session that it has no room for. It quotes, so nothing in it is made up."""

import math
import re
from collections import Counter
from collections.abc import Callable, Sequence

from acc_ray.core.task import TaskState
from acc_ray.core.values import as_text

WHOLE_TURNS = 100
MAX_DIGEST_CHARS = 8000
ASKED_CHARS, ANSWERED_CHARS, READ_CHARS = 300, 160, 4000
EARLIER = "Some earlier turns of this conversation, shortened:"


def digest(turns: Sequence[TaskState], task: TaskState, room: int, hide: Callable[[str], str]) -> str:
    """Those that share rare words with the task's input come first, then the opening turn, then the newest."""
    said = [_said(turn) for turn in turns if turn.turns and {*turn.taint} <= {*task.taint}]
    wanted = _words(as_text(task.request.input))
    shared = [wanted & _words(f"{asked} {answered}") for asked, answered in said]
    found_in = Counter(word for words in shared for word in words)
    rarity = {word: math.log((len(said) + 1) / count) for word, count in found_in.items() if count <= len(said) / 4 + 1}
    merit = [sum(rarity.get(word, 0) for word in words) + (number == 0) for number, words in enumerate(shared)]
    kept, room = {}, min(room, MAX_DIGEST_CHARS) - len(EARLIER)
    for number in sorted(range(len(said)), key=lambda number: (merit[number], number), reverse=True):
        asked, answered = map(hide, said[number])  # before the cut, which could split what is to be hidden
        row = as_text({"user": _excerpt(asked, rarity, ASKED_CHARS), "you": _excerpt(answered, rarity, ANSWERED_CHARS)})
        if (room := room - len(row) - 1) < 0:
            break
        kept[number] = row
    return "\n".join([EARLIER, *(kept[number] for number in sorted(kept))]) if kept else ""


def _said(turn: TaskState) -> tuple[str, str]:
    output = turn.ended and turn.ended.output
    return as_text(turn.request.input)[:READ_CHARS], "" if output is None else as_text(output)[:READ_CHARS]


def _words(text: str) -> set[str]:
    return {*re.findall(r"\w{3,}", text[:READ_CHARS].casefold())}


def _excerpt(text: str, rarity: dict[str, float], most: int) -> str:
    """Around its rarest wanted word, else from its start."""
    if len(text) <= most:
        return text
    rarest = max(_words(text) & rarity.keys(), key=lambda word: (rarity[word], word), default="")
    start = max(text.casefold().find(rarest) - most // 2, 0)
    return "…" * bool(start) + text[start : start + most] + "…"
