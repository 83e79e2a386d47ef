"""The graphs of a report as Mermaid or DOT."""

from __future__ import annotations

import re
from collections.abc import Iterator

from unstall.analysis.result import Loader, Node, Report
from unstall.common import units
from unstall.common.words import printable
from unstall.report import graph_text

SUFFIXES = (".mmd", ".mermaid", ".md", ".dot", ".gv")
_MARK = "Drawn by unstall"


def render(report: Report, suffix: str) -> str:
    """In the form that one of SUFFIXES stands for."""
    lines = list(_dot(report) if suffix in (".dot", ".gv") else _mermaid(report))
    return "\n".join([*(["```mermaid", *lines, "```"] if suffix == ".md" else lines), ""])


def _mermaid(report: Report) -> Iterator[str]:
    def quoted(*lines: str) -> str:
        return '"' + "<br>".join(re.sub(r"[^\w ,.:=()/-]", lambda c: f"#{ord(c[0])};", line) for line in lines) + '"'

    yield from (f"%% {_MARK}", "flowchart TD", "  classDef worst stroke:#c00,stroke-width:3px")
    for number, loader in enumerate(graph_text.drawn(report)):
        worst = graph_text.worst(loader.graph)
        yield f"  subgraph g{number} [{quoted(printable(graph_text.title(loader, report)))}]"
        for node in loader.graph:
            yield f"    g{number}n{node.id}[{quoted(*_lines(node))}]" + ":::worst" * (node is worst)
        yield f'    g{number}n0(["the loop"])'
        for node, consumer in _edges(loader):
            text = f"|{quoted(printable(node.structure))}|" if node.structure else ""
            yield f"    g{number}n{node.id} -->{text} g{number}n{consumer}"
        yield "  end"


def _dot(report: Report) -> Iterator[str]:
    def quoted(*lines: str) -> str:
        return '"' + "\\n".join(re.sub(r'["\\]', r"\\\g<0>", line).replace("&", "&amp;") for line in lines) + '"'

    yield from (f"// {_MARK}", "digraph pipeline {", "  node [shape=box];")
    for number, loader in enumerate(graph_text.drawn(report)):
        worst = graph_text.worst(loader.graph)
        yield from (
            f"  subgraph cluster_{number} {{",
            f"    label={quoted(printable(graph_text.title(loader, report)))};",
        )
        for node in loader.graph:
            style = ", color=red, penwidth=3" * (node is worst)
            yield f"    g{number}n{node.id} [label={quoted(*_lines(node))}{style}];"
        yield f'    g{number}n0 [label="the loop", shape=oval];'
        for node, consumer in _edges(loader):
            yield f"    g{number}n{node.id} -> g{number}n{consumer} [label={quoted(printable(node.structure or ''))}];"
        yield "  }"
    yield "}"


def _lines(node: Node) -> list[str]:
    share = None if node.share is None else f"{units.percent(node.share)} of the wait"
    return [
        printable(line) for line in (graph_text.label(node), node.location, graph_text.concurrency(node), share) if line
    ]


def _edges(loader: Loader) -> list[tuple[Node, int]]:
    """Each node with the id of its consumer; 0 is the loop."""
    consumers = {one: node.id for node in loader.graph for one in node.inputs}
    return [(node, consumers.get(node.id, 0)) for node in loader.graph]
