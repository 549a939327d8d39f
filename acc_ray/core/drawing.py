"""A graph of steps as a picture, for a notebook and for a terminal."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from graphlib import TopologicalSorter
from html import escape

MAX_DRAWN = 60
WIDTH, HEIGHT, GAP = 160, 42, 30
_LOOKS = {
    "pending": ("○", "#888888"),
    "running": ("◐", "#1f77b4"),
    "waiting": ("?", "#c77700"),
    "completed": ("●", "#2ca02c"),
    "failed": ("✗", "#d62728"),
    "skipped": ("-", "#888888"),
}


@dataclass(frozen=True)
class Node:
    name: str
    role: str
    parents: Sequence[str]
    fans_out: bool
    state: str = "pending"
    note: str = ""


def svg(nodes: Sequence[Node]) -> str:
    """Empty for a graph that is too large to take in."""
    if len(nodes) > MAX_DRAWN:
        return ""
    corners, filled, shapes = {}, Counter[int](), []
    for node, depth in _in_layers(nodes):
        x, y = corners[node.name] = 6 + depth * (WIDTH + GAP), 6 + filled[depth] * (HEIGHT + GAP // 2)
        filled[depth] += 1
        for left, top in map(corners.__getitem__, node.parents):
            start, end = top + HEIGHT // 2, y + HEIGHT // 2
            curve = f"M{left + WIDTH} {start}C{x - GAP // 2} {start} {x - GAP // 2} {end} {x} {end}"
            shapes.append(f'<path d="{curve}" fill="none" stroke="gray"/>')
        mark, colour = _LOOKS[node.state]
        box = f'width="{WIDTH}" height="{HEIGHT}" rx="6" fill="{colour}" fill-opacity="0.1" stroke="{colour}"'
        shapes += [f'<rect x="{x + shift}" y="{y + shift}" {box}/>' for shift in (0, 3)[: 1 + node.fans_out]]
        shapes.append(f'<text x="{x + 8}" y="{y + 17}" font-weight="bold">{mark} {escape(node.name[:20])}</text>')
        shapes.append(f'<text x="{x + 8}" y="{y + 34}">{escape(f"{node.role[:15]} {node.note}"[:24])}</text>')
    size = f'width="{len(filled) * (WIDTH + GAP)}" height="{max(filled.values()) * (HEIGHT + GAP // 2)}"'
    return f'<svg {size} font-size="11" fill="currentColor" role="img">{"".join(shapes)}</svg>'


def lines(nodes: Sequence[Node]) -> Iterator[str]:
    """Each step under those that it needs, indented by its depth. Of a large graph, those that need attention."""
    placed = _in_layers(nodes)
    if len(placed) > MAX_DRAWN:
        yield ", ".join(f"{count:,} {state}" for state, count in Counter(node.state for node in nodes).items())
        placed = [(node, 0) for node, _ in placed if node.state in ("failed", "waiting")][:MAX_DRAWN]
    for node, depth in placed:
        after = f"  ← {', '.join(node.parents[:8])}{', …' * (len(node.parents) > 8)}" if node.parents else ""
        label = f"{_LOOKS[node.state][0]} {node.name} ({node.role}{', for each' * node.fans_out})"
        yield f"{'  ' * min(depth, 10)}{label} {node.state} {node.note}".rstrip() + after


def _in_layers(nodes: Sequence[Node]) -> list[tuple[Node, int]]:
    named, depth = {node.name: node for node in nodes}, dict[str, int]()
    for name in TopologicalSorter({node.name: node.parents for node in nodes}).static_order():
        depth[name] = max((depth[parent] + 1 for parent in named[name].parents), default=0)
    return sorted(((node, depth[node.name]) for node in nodes), key=lambda placed: placed[1])
