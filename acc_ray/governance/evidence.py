"""What Falco, Tetragon, RHACS and NetObserv saw, in one form."""

import posixpath
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from acc_ray.core import events as ev
from acc_ray.core.values import Json, JsonObject

PROGRAMS = ("/usr/bin/", "/bin/", "/app/", "/usr/local/bin/python")
KEPT, LONGEST = 64, 300
_MEMORY = re.compile(r"/proc/[^/]+(/task/[^/]+)?/mem")


class Sighting(NamedTuple):
    hook: str  # execve, openat or connect
    target: str
    pod: str = ""
    agent: str = ""


def sighting_in(event: JsonObject) -> tuple[str, Sighting] | None:
    """With its source, which its form shows. None for a kind of event that says nothing of the three hooks."""
    for source, (marks, read) in _SOURCES.items():
        if isinstance(event, dict) and not event.keys().isdisjoint(marks):
            found = read(event)
            return (source, found) if found and found.target else None
    raise ValueError("it is no event of Falco, Tetragon, RHACS or NetObserv")


def finding_of(source: str, sighting: Sighting, programs: Sequence[str]) -> ev.Finding:
    hook, target = sighting.hook, sighting.target
    path, rule = posixpath.normpath("/" + target.lstrip("/")), ""
    # A program's bare name shows nothing of where it lies.
    if hook == "execve" and target.startswith("/") and not path.startswith(tuple(programs)):
        rule = "K-001"
    elif hook == "openat" and _MEMORY.fullmatch(path):
        rule = "K-002"
    return ev.Finding(source, hook, target[:LONGEST], rule)


def merged(old: Sequence[ev.Finding], new: Sequence[ev.Finding]) -> tuple[ev.Finding, ...]:
    """The newest of each kind. No number of harmless ones pushes out one that breaks a rule."""
    every = [*dict.fromkeys([*old, *new])]
    groups = ([each for each in every if each.rule == rule] for rule in dict.fromkeys(each.rule for each in every))
    return tuple(each for group in groups for each in group[-KEPT:])


def _at(value: Json, *path: str | int) -> str:
    for step in path:
        try:
            value = value[step]
        except (LookupError, TypeError):
            return ""
    return str(value) if isinstance(value, str | int) else ""


def _falco(event: JsonObject) -> Sighting | None:
    def field(name: str) -> str:
        return _at(event, "output_fields", name)

    kind, pod = (field("evt.type") or _at(event, "rule")).lower(), field("k8s.pod.name")
    if re.search("connect|network|outbound", kind):
        return Sighting(
            "connect", f"{field('fd.rip')}:{field('fd.rport')}" if field("fd.rip") else field("fd.name"), pod
        )
    if re.search("open|read|write|file", kind):
        return Sighting("openat", field("fd.name"), pod)
    if re.search("exec|spawn|launch|shell|process", kind):
        return Sighting("execve", field("proc.exepath") or field("proc.name"), pod)
    return None


def _tetragon(event: JsonObject) -> Sighting | None:
    if begun := event.get("process_exec"):
        return Sighting("execve", _at(begun, "process", "binary"), _at(begun, "process", "pod", "name"))
    probe = event.get("process_kprobe")
    pod = _at(probe, "process", "pod", "name")
    if address := _at(probe, "args", 0, "sock_arg", "daddr"):
        return Sighting("connect", f"{address}:{_at(probe, 'args', 0, 'sock_arg', 'dport')}", pod)
    return Sighting(
        "openat", _at(probe, "args", 0, "file_arg", "path") or _at(probe, "args", 1, "file_arg", "path"), pod
    )


def _rhacs(event: JsonObject) -> Sighting | None:
    alert = event.get("alert", event)
    process = ("processViolation", "processes", 0)
    pod = _at(alert, *process, "podId") or _at(alert, "podId") or _at(alert, "deployment", "name")
    if (kind := _at(alert, "violationType")) == "FILE_ACCESS":
        return Sighting("openat", _at(alert, "fileAccess", "path") or _at(alert, "path"), pod)
    if kind == "NETWORK_FLOW":
        return Sighting(
            "connect", _at(alert, "networkFlowInfo", "destination", "name") or _at(alert, "destination"), pod
        )
    return Sighting(
        "execve", _at(alert, *process, "signal", "execFilePath") or _at(alert, "processViolation", "name"), pod
    )


def _netobserv(event: JsonObject) -> Sighting | None:
    return Sighting("connect", f"{_at(event, 'DstAddr')}:{_at(event, 'DstPort')}", _at(event, "SrcK8S_Name"))


def _kernel_event(event: JsonObject) -> Sighting | None:
    targets = {
        "execve": _at(event, "detail", "binary"),
        "openat": _at(event, "detail", "path"),
        "connect": f"{_at(event, 'detail', 'dst_ip')}:{_at(event, 'detail', 'dst_port')}",
    }
    hook = _at(event, "hook")
    return Sighting(hook, targets.get(hook, ""), _at(event, "pod_name"), _at(event, "agent_id"))


_SOURCES: dict[str, tuple[tuple[str, ...], Callable[[JsonObject], Sighting | None]]] = {
    "falco": (("output_fields",), _falco),
    "tetragon": (("process_exec", "process_kprobe", "process_exit", "process_tracepoint"), _tetragon),
    "rhacs": (("alert", "violationType", "processViolation"), _rhacs),
    "netobserv": (("DstAddr",), _netobserv),
    "acc": (("hook",), _kernel_event),
}
