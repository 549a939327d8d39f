"""What a role's learning has saved, counted from the journal."""

from dataclasses import dataclass
from itertools import islice

from acc_ray.core import events as ev
from acc_ray.core.display import Displayed, Table
from acc_ray.core.values import digest_of, parse_json
from acc_ray.journal.journal import Journal
from acc_ray.journal.reader import PAGE

CURVE_POINTS = 40


@dataclass(frozen=True)
class Learning(Displayed):
    role: str
    tasks: int  # completed
    by_reflex: int
    calls_saved: int  # these two go by the average of the tasks that the model answered
    tokens_saved: int
    audits: int
    audits_agreed: int
    feedback: int
    notes: int  # that have been written
    reflex: str
    curve: list[tuple[int, float]]  # after so many tasks, the share of the latest that needed no model

    def tables(self) -> list[Table]:
        facts = {
            "completed tasks": self.tasks,
            "answered by reflex": f"{self.by_reflex} ({self.by_reflex / max(self.tasks, 1):.0%})",
            "saved": f"{self.calls_saved:,} model calls, {self.tokens_saved:,} tokens",
            "audits": f"{self.audits_agreed} of {self.audits} agreed",
            "feedback": self.feedback,
            "notes": self.notes,
            "reflex": self.reflex,
        }
        return [Table.of(f"Learning of {self.role}", facts)]

    def _repr_html_(self) -> str:
        points = " ".join(f"{40 + 440 * count / self.tasks:.0f},{130 - 120 * share:.0f}" for count, share in self.curve)
        labels = [
            (35, 14, "100%"),
            (35, 134, "0%"),
            (480, 148, f"{self.tasks:,} tasks"),
            (330, 148, "answered by reflex"),
        ]
        texts = "".join(f'<text x="{x}" y="{y}" text-anchor="end">{text}</text>' for x, y, text in labels)
        plot = (
            f'<svg width="490" height="155" font-size="11" fill="currentColor" role="img">{texts}'
            '<path d="M40 10V130H480" fill="none" stroke="gray"/>'
            f'<polyline points="{points}" fill="none" stroke="#1f77b4" stroke-width="2"/></svg>'
        )
        return super()._repr_html_() + (plot if self.by_reflex else "")


def learning_of(journal: Journal, name: str) -> Learning:
    control = journal.control()
    role, signed = control.role(name), control.reflex_of(control.role(name))
    reflexive: list[bool] = []
    guesses: dict[str | None, str] = {}
    spent, audits, agreed, notes, reviewed = ev.Usage(), 0, 0, 0, set[str | None]()
    records = journal.records(kinds=("memory.recalled", "task.ended", "feedback.given", "note.signed"))
    while page := [*islice(records, PAGE)]:
        own = {row.id for row in journal.task_rows([*{r.task_id for r in page if r.task_id}]) if row.role == name}
        for record in page:
            match record.body:
                case ev.NoteSigned(role=owner):
                    notes += owner == name
                case _ if record.task_id not in own:
                    pass
                case ev.Recalled(guess=guess, audit_rate=rate) if rate:
                    guesses[record.task_id] = guess
                case ev.FeedbackGiven():
                    reviewed.add(record.task_id)
                case ev.TaskEnded(state="completed", source=source) as ended if source != "delegated" or role.handed_to:
                    reflexive.append(ended.source == "reflex")
                    spent += ended.usage
                    if guess := guesses.pop(record.task_id, ""):
                        audits, agreed = audits + 1, agreed + (digest_of(parse_json(guess)) == digest_of(ended.output))
    saved, step = sum(reflexive), max(len(reflexive) // CURVE_POINTS, 10)
    each = saved / max(len(reflexive) - saved, 1)
    curve = [(end, round(sum(reflexive[end - step : end]) / step, 3)) for end in range(step, len(reflexive) + 1, step)]
    if signed and signed.threshold is not None:
        state = f"stands on {signed.examples} examples: about {signed.coverage:.0%} of tasks at {signed.agreement:.1%}"
    else:
        state = signed.reason if signed else "none yet: it needs more examples" if role.reflexes else "not asked for"
    savings = (round(spent.steps * each), round(spent.total_tokens * each))
    return Learning(name, len(reflexive), saved, *savings, audits, agreed, len(reviewed), notes, state, curve)
