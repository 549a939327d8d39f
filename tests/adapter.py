"""An adapter that does as its task says."""

import json
import os
import signal
import sys
import time
from pathlib import Path

spec = json.load(sys.stdin)


def emit(type, **data):
    print(
        json.dumps({"v": 1, "type": type, "ts": "2026-01-01T00:00:00Z", "sessionId": "own", "data": data}), flush=True
    )


signal.signal(signal.SIGINT, lambda *_: (Path("interrupted").touch(), sys.exit(130)))
emit("session.started", agentName=spec["metadata"]["name"])
match spec["task"]:
    case "hang":
        time.sleep(60)
    case "crash":
        sys.exit(3)
    case "garbage":
        print('{"v": 2, "type": "message"}')
    case "flood":
        print("x" * 2**21)
    case "secrets":
        emit("message", role="assistant", text=" ".join(name for name in os.environ if "KEY" in name))
    case task:
        emit("message", role="assistant", text=task)
emit("session.ended", reason="completed")
