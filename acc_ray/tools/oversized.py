"""A result too long for a prompt is kept as an artifact, of which the model reads the parts it needs."""

from acc_ray.core import events as ev
from acc_ray.core.history import WHOLE_TURNS
from acc_ray.core.roles import READ_RESULT
from acc_ray.governance.secrets import mask
from acc_ray.journal.chain import artifact_digest
from acc_ray.journal.journal import Journal
from acc_ray.tools.tool import AnyTool, Context, Tool

MAX_RESULT_BYTES = 64 * 2**20
REF_CHARS = 12


def finished(
    call: ev.Call, outcome: ev.Outcome, text: str, seconds: float, max_chars: int
) -> tuple[ev.ToolFinished, list[bytes]]:
    """The event for a call that ran, and the artifact that it refers to, if any."""
    text = mask(text)
    content = text.encode(errors="replace")
    if len(text) <= max_chars or call.tool == READ_RESULT:
        return ev.ToolFinished(call.id, outcome, content.decode(), None, seconds), []
    start = text[:max_chars].encode(errors="replace").decode()
    if len(content) > MAX_RESULT_BYTES:
        note = f"[{call.tool} ran, but its result is over {MAX_RESULT_BYTES:,} bytes. All but its start is lost.]"
        return ev.ToolFinished(call.id, outcome, f"{note}\n{start}", None, seconds), []
    digest = artifact_digest(content)
    note = f"[Long result. {_page_note(digest, 0, max_chars, len(text))}]"
    return ev.ToolFinished(call.id, outcome, f"{note}\n{start}", digest, seconds), [content]


def reader(journal: Journal, max_chars: int) -> AnyTool:
    def read_result(ctx: Context, ref: str, offset: int = 0) -> str:
        """Read on in a long result of an earlier call, from a character offset."""
        task = journal.task(ctx.task_id)
        visible = [task, *journal.earlier_turns(task.accepted, WHOLE_TURNS)]
        digests = {call.artifact[:REF_CHARS]: call.artifact for t in visible for call in t.calls() if call.artifact}
        if ref not in digests:
            raise LookupError(f"no long result in this conversation has the ref {ref!r}")
        text, start = journal.artifact(digests[ref]).decode(), max(offset, 0)
        return f"[{_page_note(ref, start, start + max_chars, len(text))}]\n{text[start : start + max_chars]}"

    return Tool(read_result, effect="read")


def _page_note(digest: str, start: int, end: int, length: int) -> str:
    more = f' For more, call {READ_RESULT} with ref "{digest[:REF_CHARS]}" and offset {end}.' if end < length else ""
    return f"Characters {min(start, length)} to {min(end, length)} of {length}.{more}"
