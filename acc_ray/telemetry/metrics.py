"""Prometheus metrics. Counters begin at zero with the observer; gauges are read from the journal at each scrape."""

import time
from collections import Counter as Tally
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import get_args

from aiohttp import web
from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from acc_ray.core import events as ev
from acc_ray.core.control import Control
from acc_ray.core.errors import JournalError
from acc_ray.journal import news
from acc_ray.journal.journal import Journal

_SECONDS = (0.01, 0.05, 0.25, 1, 2.5, 5, 10, 30, 60, 300, 1800, 86_400)
_COUNTED = ("model.replied", "tool.finished", "reflex.answered", "drive.changed")
Labels = tuple[str, ...]


class Metrics:
    def __init__(
        self, journal: Journal, agents: Callable[[Control], Mapping[Labels, int]], traced: Callable[[], int | None]
    ) -> None:
        self._journal, self._agents, self._traced = journal, agents, traced
        self._name, self._cursor = journal.control().name, journal.head().seq
        self.registry = registry = CollectorRegistry()
        registry.register(self)  # first, since it gives the counters their zeros

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"acc_{name}", meaning, ["collective", "role", *labels], registry=registry)

        self._ended = counter("tasks_ended", "Tasks that have ended.", "state")
        self._calls = counter("model_calls", "Replies of models.")
        self._tokens = counter("model_tokens", "Tokens that models read and wrote.", "type")
        self._tools = counter("tool_calls", "Tool calls, whether or not they ran.", "outcome")
        self._reflexes = counter("reflex_answers", "Answers given with no model call.")
        meaning = "Genomes that were added, admitted, promoted, removed and so on."
        self._genomes = Counter("acc_drive_changes", meaning, ["collective", "what"], registry=registry)
        meaning, labels = "From acceptance to ending, waits included.", ["collective", "role"]
        self._seconds = Histogram("acc_task_duration_seconds", meaning, labels, buckets=_SECONDS, registry=registry)
        self._runner: web.ServerRunner | None = None

    async def listen(self, address: str) -> None:
        """Raises OSError."""
        host, _, port = address.rpartition(":")
        self._runner = web.ServerRunner(web.Server(self._scrape, access_log=None), shutdown_timeout=1)
        await self._runner.setup()
        await web.TCPSite(self._runner, host.strip("[]"), int(port)).start()

    async def close(self) -> None:
        if self._runner:
            await self._runner.cleanup()

    def catch_up(self) -> None:
        name, head = self._name, self._journal.head().seq
        endings = news.endings(self._journal, self._cursor, head)
        records = [record for record in self._journal.records(self._cursor, kinds=_COUNTED) if record.seq <= head]
        self._cursor = head
        for ended in endings:
            self._ended.labels(name, ended.role, ended.state if ended.stands else "failed").inc()
            self._seconds.labels(name, ended.role).observe(max(ended.seconds, 0))
        sums = Tally[tuple[Counter, Labels]]()
        for record in records:
            role = record.writer.rpartition("-")[0]
            match record.body:
                case ev.ModelReplied(usage=usage):
                    sums[self._calls, (role,)] += 1
                    sums[self._tokens, (role, "input")] += usage.input_tokens
                    sums[self._tokens, (role, "output")] += usage.output_tokens
                case ev.ToolFinished(outcome=outcome):
                    sums[self._tools, (role, outcome)] += 1
                case ev.DriveChanged(what=what, count=count):
                    sums[self._genomes, (what,)] += count
                case _:
                    sums[self._reflexes, (role,)] += 1
        for (counter, labels), amount in sums.items():
            counter.labels(name, *labels).inc(amount)

    def collect(self) -> Iterator[Metric]:
        try:
            gauges, is_up = [*self._gauges()], 1
        except JournalError:
            gauges, is_up = [], 0
        yield from gauges
        yield self._gauge("journal_up", "Whether the observer can read the journal.", (), {(): is_up})

    def _gauges(self) -> Iterator[Metric]:
        journal, gauge = self._journal, self._gauge
        control, head, decisions = journal.control(), journal.head().seq, journal.open_decisions()
        for role in control.roles:  # Prometheus sees no increase in a series that begins at 1
            self._reflexes.labels(self._name, role)
            for state in ev.ENDED:
                self._ended.labels(self._name, role, state)
        events = CounterMetricFamily("acc_journal_events", "Events in the journal.", labels=["collective"])
        events.add_metric([self._name], head)
        yield events
        tasks = Tally[Labels]()
        for role, state, reason, _, count in journal.open_counts():
            tasks[role, state, reason] += count
        yield gauge("tasks_open", "Tasks that have not ended.", ("role", "state", "reason"), tasks)
        kinds: dict[Labels, int] = {
            (kind,): sum(row.type == kind for row in decisions) for kind in get_args(ev.DecisionKind)
        }
        yield gauge("decisions_open", "Questions that wait for a person.", ("kind",), kinds)
        age = time.time() - journal.record(decisions[0].seq).at if decisions else 0
        yield gauge("decision_oldest_seconds", "How long the oldest of them has waited.", (), {(): age})
        yield gauge("agents", "Agents that are up, down or asleep.", ("role", "state"), self._agents(control))
        yield gauge("stop_all", "Whether STOP ALL is in force.", (), {(): bool(control.stop)})
        links: dict[Labels, int] = {
            (peer,): bool((link := control.links.get(peer)) and link.way) for peer in control.hosts
        }
        yield gauge("peer_link_up", "Whether a peer that is called can be reached.", ("peer",), links)
        backlog = 0 if (cursor := self._traced()) is None else max(head - cursor, 0)
        yield gauge("trace_backlog_events", "Events that the export of traces is behind.", (), {(): backlog})

    def _gauge(self, name: str, meaning: str, labels: Sequence[str], values: Mapping[Labels, float]) -> Metric:
        family = GaugeMetricFamily(f"acc_{name}", meaning, labels=["collective", *labels])
        for key, value in values.items():
            family.add_metric([self._name, *key], value)
        return family

    async def _scrape(self, request: web.BaseRequest) -> web.Response:
        if request.path != "/metrics":
            return web.Response(status=404)
        kind = "text/plain; version=0.0.4; charset=utf-8"
        return web.Response(body=generate_latest(self.registry), headers={"Content-Type": kind})
