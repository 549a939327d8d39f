"""What a page or an action works with: the collective, who is looking, and the jobs that are too slow for a page."""

import logging
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from acc_ray.client.board import Board
from acc_ray.client.collective import Collective, channel_of
from acc_ray.client.reports import Reports
from acc_ray.client.visit import Visit
from acc_ray.console.blocks import Block, Form, Note
from acc_ray.core.access import Caller
from acc_ray.core.display import clock
from acc_ray.core.errors import AccError

log = logging.getLogger(__name__)


@dataclass
class Jobs:
    """The last result of each, which this process keeps."""

    board: Reports[Board] | None = None  # of the agents outside, under the lock
    lock: threading.Lock = field(default_factory=threading.Lock)
    _running: dict[str, threading.Thread] = field(default_factory=dict)
    _results: dict[str, list[Block]] = field(default_factory=dict)

    def start(self, name: str, work: Callable[[], list[Block]]) -> None:
        def run() -> None:
            try:
                self._results[name] = [*work(), Note(f"As of {clock(time.time())}.")]
            except Exception as error:
                log.warning("The job %s failed: %s", name, error, exc_info=not isinstance(error, AccError))
                self._results[name] = [Note(str(error), "bad")]
            del self._running[name]

        if self._running.setdefault(name, thread := threading.Thread(target=run, daemon=True)) is thread:
            thread.start()

    def has_run(self, name: str) -> bool:
        return name in self._running or name in self._results

    def shown(self, name: str, button: str) -> list[Block]:
        first = Note("Working on it…", "busy") if name in self._running else Form("job", [button], fixed={"name": name})
        return [first, *self._results.get(name, ())]


class Seat:
    def __init__(self, team: Collective, caller: Caller, jobs: Jobs) -> None:
        self.team, self.caller, self.jobs, self.channel = team, caller, jobs, channel_of(team)
        self.journal, self.visit, self.by = self.channel.journal, Visit(self.channel, caller), caller.principal
