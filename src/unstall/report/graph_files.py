"""Export the graphs of a run's loaders as Mermaid or DOT."""

from __future__ import annotations

import re
from collections.abc import Iterator

from unstall.analysis.result import Loader, Node, Report
from unstall.common import units, words
from unstall.report import loaders, pipeline

SUFFIXES = (".mmd", ".mermaid", ".md", ".dot", ".gv")
# The first line of a file, by which `--graph` knows that it may replace it.
_SIGNATURE = "Drawn by unstall"
_LOOP_ID = 0


def render(report: Report, suffix: str) -> str:
    """Return the text of a graph file with one of SUFFIXES."""
    lines = list(_dot_lines(report) if suffix in (".dot", ".gv") else _mermaid_lines(report))
    if suffix == ".md":
        lines = ["```mermaid", *lines, "```"]
    return "\n".join(lines) + "\n"


def _mermaid_lines(report: Report) -> Iterator[str]:
    yield f"%% {_SIGNATURE}"
    yield "flowchart TD"
    yield "  classDef worst stroke:#c00,stroke-width:3px"
    for number, loader in enumerate(pipeline.drawn_loaders(report)):
        worst = pipeline.worst_node(loader.graph)
        yield f"  subgraph g{number} [{_quote_mermaid(loaders.short_title(loader, report))}]"
        for node in loader.graph:
            style = ":::worst" if node is worst else ""
            yield f"    g{number}n{node.id}[{_quote_mermaid(*_node_lines(node))}]{style}"
        yield f'    g{number}n{_LOOP_ID}(["the loop"])'
        for node, consumer_id in _edges(loader):
            label = f"|{_quote_mermaid(node.structure)}|" if node.structure else ""
            yield f"    g{number}n{node.id} -->{label} g{number}n{consumer_id}"
        yield "  end"


def _dot_lines(report: Report) -> Iterator[str]:
    yield f"// {_SIGNATURE}"
    yield "digraph pipeline {"
    yield "  node [shape=box];"
    for number, loader in enumerate(pipeline.drawn_loaders(report)):
        worst = pipeline.worst_node(loader.graph)
        yield f"  subgraph cluster_{number} {{"
        yield f"    label={_quote_dot(loaders.short_title(loader, report))};"
        for node in loader.graph:
            style = ", color=red, penwidth=3" if node is worst else ""
            yield f"    g{number}n{node.id} [label={_quote_dot(*_node_lines(node))}{style}];"
        yield f'    g{number}n{_LOOP_ID} [label="the loop", shape=oval];'
        for node, consumer_id in _edges(loader):
            yield f"    g{number}n{node.id} -> g{number}n{consumer_id} [label={_quote_dot(node.structure or '')}];"
        yield "  }"
    yield "}"


def _quote_mermaid(*lines: str) -> str:
    escaped = (re.sub(r"[^\w ,.:=()/-]", lambda match: f"#{ord(match[0])};", words.printable(line)) for line in lines)
    return '"' + "<br>".join(escaped) + '"'


def _quote_dot(*lines: str) -> str:
    escaped = (re.sub(r'["\\]', r"\\\g<0>", words.printable(line)).replace("&", "&amp;") for line in lines)
    return '"' + "\\n".join(escaped) + '"'


def _node_lines(node: Node) -> list[str]:
    share = None if node.share is None else f"{units.percent(node.share)} of the wait"
    return list(filter(None, (pipeline.node_label(node), node.location, pipeline.describe_concurrency(node), share)))


def _edges(loader: Loader) -> list[tuple[Node, int]]:
    """Pair each node with the id of the node that reads it, or of the loop."""
    consumer_ids = {input_id: node.id for node in loader.graph for input_id in node.inputs}
    return [(node, consumer_ids.get(node.id, _LOOP_ID)) for node in loader.graph]
