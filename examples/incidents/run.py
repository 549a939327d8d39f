"""Sums up a folder of incident reports: `python run.py [FOLDER]`. Kill it, run it again, and it goes on."""

import hashlib
import sys
from pathlib import Path

import acc_ray as acc

HERE = Path(__file__).parent
folder = Path(sys.argv[1]) if len(sys.argv) > 1 else HERE / "reports"
reports = [path.read_text() for path in sorted(folder.iterdir()) if path.is_file()]
run_id = "incidents-" + hashlib.sha256(repr(reports).encode()).hexdigest()[:8]  # the same reports, the same run

with acc.start(config=HERE / "acc-config.yaml") as team:
    run = team.submit_plan(HERE / "plan.yaml", reports, id=run_id)
    run.wait()
    print(run.picture(), file=sys.stderr)
    print(run.checked(run.peek()).output)
