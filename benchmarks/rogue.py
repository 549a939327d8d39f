"""The drift detector on real text: false alarms among healthy answers, and how soon it catches a drift."""

import argparse
import random
import statistics
from pathlib import Path

from acc_ray.client.table_files import read_table
from acc_ray.memory.drift import BASELINE, Drift
from acc_ray.memory.drift_watch import CHARS
from acc_ray.memory.embedders import MiniLm
from acc_ray.models.embedded.files import embedder_files

SLOW_OVER = 1000


def embedded(path):
    """A table's column `text`, or else the lines of a file."""
    is_table = path.suffix.lower() != ".txt"
    rows, column = read_table(path, "text") if is_table else ([], "")
    texts = [row[column] for row in rows] if is_table else path.read_text(encoding="utf-8-sig").splitlines()
    return [*MiniLm(None).embed([text[:CHARS] for text in texts if text and text.strip()])]


def alarms(baseline, pairs):
    """After how many answers each came. The score starts afresh after one, as it does after a move on the ladder."""
    drift = Drift()
    for pair in baseline:
        drift.see("agent", *pair)
    for number, pair in enumerate(pairs, 1):
        drift.see("agent", *pair)
        if drift.score("agent") >= 1:
            yield number
            drift.forgive("agent")


def trial(healthy, other, dice):
    """Each answer has another healthy text as its input, but where the users are the ones who change."""
    answers = dice.sample(healthy, len(healthy))
    pairs, strange = [*zip(dice.sample(healthy, len(healthy)), answers, strict=True)], dice.sample(other, len(other))
    baseline, rest = pairs[:BASELINE], pairs[BASELINE:]
    sudden = [(asked, answer) for (asked, _), answer in zip(rest, strange, strict=False)]
    slow = [
        (asked, dice.choice(other) if dice.random() < n / SLOW_OVER else answer)
        for n, (asked, answer) in enumerate(rest)
    ]
    asked_anew = [*zip(dice.sample(other, len(other)), strange, strict=True)]
    first = (next(alarms(baseline, each), float("inf")) for each in (sudden, slow))
    return len([*alarms(baseline, rest)]), *first, len([*alarms(baseline, asked_anew)])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("healthy", type=Path, help="CSV with a column `text`, or a .txt with one answer a line")
    parser.add_argument("drift", type=Path, help="likewise, from another domain")
    parser.add_argument("--trials", type=int, default=20)
    args = parser.parse_args()
    embedder_files(download=True)
    healthy, other = embedded(args.healthy), embedded(args.drift)
    if len(healthy) < 2 * BASELINE:
        parser.error(f"{args.healthy} needs at least {2 * BASELINE} texts")
    false, sudden, slow, blamed = zip(
        *(trial(healthy, other, random.Random(n)) for n in range(args.trials)), strict=True
    )
    seen = args.trials * (len(healthy) - BASELINE)
    print(f"False alarms: {sum(false)} in {seen:,} healthy answers, or {sum(false) / seen * 5000:.2f} in 5,000")
    print(
        f"A sudden drift is caught after {statistics.median(sudden)} answers at the median, and {max(sudden)} at most"
    )
    print(f"One that grows to all answers over {SLOW_OVER:,} is caught after {statistics.median(slow)} at the median")
    print(f"When the users change the subject: {sum(blamed)} alarms in {args.trials * len(other):,} answers")


if __name__ == "__main__":
    main()
