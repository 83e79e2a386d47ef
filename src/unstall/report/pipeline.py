"""Show a loader's graph of operations: as a text drawing, a flow chart, a table of nodes, or a Mermaid or DOT file."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence

from unstall.analysis.result import Loader, Node, Report
from unstall.common import units, words
from unstall.report import loaders
from unstall.report.document import Block, Document, Drawing, FlowChart, FlowNode, Folded, Heading, Hint, Table

_MAX_LOADERS = 8
# A larger graph would be an unreadable chart, and its table a very long one.
_MAX_CHARTED_NODES = 200
# From this part of the whole wait, the first batch needs a remark, because no node's share includes it.
_SLOW_START_SHARE = 0.25
# When one element took this part of a node's time, the node's share may be an accident.
_ONE_OFF_SHARE = 0.5
_COLUMNS = ("", "node", "inputs", "at", "wait", "runs in", "total", "each", "min", "mean", "max", "elements", "bytes")
_WORD_COLUMNS = ("node", "inputs", "at", "runs in")
_DROPPED_FIRST = ("at", "min", "max", "each", "bytes", "inputs", "elements", "mean")
# Under a drawing, a narrow table first drops the columns that the drawing repeats.
_DROPPED_FIRST_UNDER_DRAWING = ("at", "bytes", "elements", "inputs", "min", "max", "each", "mean")
GRAPH_SUFFIXES = (".mmd", ".mermaid", ".md", ".dot", ".gv")
# The first line of a file, by which `--graph` knows that it may replace it.
_SIGNATURE = "Drawn by unstall"
_LOOP_ID = 0


def graph_document(report: Report) -> Document:
    """Build what `report --graph` prints: each loader's drawing, its table of nodes, and remarks on them."""
    blocks: list[Block] = []
    for loader in drawn_loaders(report):
        waited = f"waited {units.duration(loader.wait_seconds)} for {units.count(loader.batches, 'batch', 'batches')}"
        blocks.append(Heading(loaders.short_title(loader, report), ", ".join(filter(None, (loader.location, waited)))))
        blocks.append(Drawing(draw_graph(loader.graph)))
        if loader.batches:
            blocks += [*node_table(loader.graph, dropped_first=_DROPPED_FIRST_UNDER_DRAWING), *_remarks(loader)]
    if left_out := _loaders_with_graphs(report)[_MAX_LOADERS:]:
        blocks.append(f"In --json: {units.count(len(left_out), 'more loader')}.")
    if not blocks:
        reason = "No loader that unstall can look into was seen." if report.loaders else report.reason
        blocks.append(Heading("No graph.", reason))
    return Document([*blocks, *(f"Note: {note}" for note in report.notes if not note.startswith("Not checked"))])


def drawn_loaders(report: Report) -> list[Loader]:
    """Return the loaders whose graphs are drawn, each on one rank."""
    return _loaders_with_graphs(report)[:_MAX_LOADERS]


def _loaders_with_graphs(report: Report) -> list[Loader]:
    return [loader for loader in loaders.distinct_loaders(report) if loader.graph]


def worst_node(graph: Sequence[Node]) -> Node | None:
    """Return the node with the largest share of the wait."""
    return max((node for node in graph if node.share), key=lambda node: node.share or 0, default=None)


def node_label(node: Node) -> str:
    """Return a node's name with its parameters, such as `batch(32)`."""
    return f"{node.name}({node.parameters})" if node.parameters else node.name


def describe_concurrency(node: Node) -> str:
    """Return words such as `2 processes x 16 threads`, or nothing for a node that runs on its consumer's thread."""
    processes = node.processes and units.count(node.processes, "process", "processes")
    threads = node.threads and units.count(node.threads, "thread")
    return " x ".join(count for count in (processes, threads) if count)


def _final_nodes(graph: Sequence[Node]) -> list[int]:
    """Return the ids of the nodes that the loop itself reads."""
    inputs = {node_id for node in graph for node_id in node.inputs}
    return [node.id for node in graph if node.id not in inputs]


def _remarks(loader: Loader) -> Iterator[str]:
    graph = loader.graph
    if (pipelines := len(_final_nodes(graph))) > 1:
        yield f"The same lines made these {pipelines} pipelines, and the loop read them one after another."
    if untimed := sum(node.total_seconds is None for node in graph):
        yield f"Without a row, as no time was measured: {untimed} of the {len(graph)} nodes."
    first_batch = loader.first_batch_seconds or 0
    has_processes = any(node.processes for node in graph)
    starts_slowly = has_processes and first_batch > _SLOW_START_SHARE * (loader.wait_seconds or math.inf)
    if starts_slowly:
        took = units.duration(first_batch)
        yield f"The first batch took {took}, with the start of the processes. That is in no share."
    worst = worst_node(graph)
    if worst is None or len(graph) - untimed < 2:
        return
    when = "Once they run, " if starts_slowly else ""
    place = f", at {worst.location}" if worst.location else ""
    yield f"{when}{units.percent(worst.share)} of the wait is for [{worst.id}] {node_label(worst)}{place}."
    if (worst.elements or 0) > 2 and (worst.max_seconds or 0) > _ONE_OFF_SHARE * (worst.total_seconds or math.inf):
        yield (
            f"One element took {units.duration(worst.max_seconds)} of that node's "
            f"{units.duration(worst.total_seconds)}. It may be a start-up or a garbage collection, "
            "which a longer run would dilute."
        )


def draw_graph(graph: Sequence[Node]) -> list[str]:
    """Draw a graph as lines of text, from its sources down to the loop. Branches stand above the node they feed."""
    nodes = {node.id: node for node in graph}
    unconsumed: dict[int, list[str]] = {}

    def take_branches(inputs: Sequence[int]) -> list[str]:
        branches = [[*unconsumed.pop(id_), f"  │ {_describe_output(nodes[id_])}".rstrip()] for id_ in inputs]
        if len(branches) < 2:
            return [line for branch in branches for line in branch]
        first, *others = branches
        lines = [f"    {line}" for line in first] + ["  ┌───┘"]
        for branch in others:
            lines += [f"  │ {line}" for line in branch] + ["  ├───┘"]
        return lines

    for node in graph:
        concurrency = describe_concurrency(node)
        facts = (f"[{node.id}] {node_label(node)}", node.location, concurrency and f"in {concurrency}")
        unconsumed[node.id] = [*take_branches(node.inputs), "  ".join(filter(None, facts))]
    return [*take_branches(_final_nodes(graph)), "the loop"]


def _describe_output(node: Node) -> str:
    """Return the structure of the elements that a node hands on, and their number and size."""
    amounts = []
    if node.elements is not None:
        amounts.append(_mark_estimate(units.count(node.elements, "element"), node))
    if node.bytes is not None:
        amounts.append(units.size(node.bytes))
    return "  ".join(filter(None, (node.structure, f"({', '.join(amounts)})" if amounts else None)))


def flow_chart(graph: Sequence[Node]) -> list[Block]:
    """Build the page's chart of a graph, with its table of nodes folded away. A very large graph gets only a table."""
    if not graph:
        return []
    if len(graph) > _MAX_CHARTED_NODES:
        excuse = Hint(f"Its {len(graph):,} nodes are too many to draw. These wait most.")
        return [excuse, *node_table(graph, _MAX_CHARTED_NODES)]
    worst = worst_node(graph)
    nodes = [
        FlowNode(
            id=node.id,
            name=node.name,
            parameters=node.parameters,
            facts=", ".join(filter(None, (node.location, describe_concurrency(node)))),
            inputs=node.inputs,
            output=node.structure,
            share=node.share,
            is_worst=node is worst,
        )
        for node in graph
    ]
    return [FlowChart(nodes), Folded("Times of each node", node_table(graph))]


def node_table(
    graph: Sequence[Node], limit: int | None = None, dropped_first: Sequence[str] = _DROPPED_FIRST
) -> list[Block]:
    """Build the table of the timed nodes, the largest share first. A legend follows unless the rows are limited."""
    timed = sorted((node for node in graph if node.total_seconds is not None), key=lambda node: -(node.share or 0))
    if not (rows := [_node_row(node) for node in timed[:limit]]):
        return []
    table = Table(_COLUMNS, rows, tuple(map(_COLUMNS.index, _WORD_COLUMNS)), tuple(map(_COLUMNS.index, dropped_first)))
    return [table, *_legend(timed)] if limit is None else [table]


def _legend(nodes: Sequence[Node]) -> Iterator[str]:
    if any(node.threads or node.processes for node in nodes):
        yield "p: processes. t: threads. Their reader's total has the wait for them; the blame is passed on."
    if any(node.normalised_seconds != node.total_seconds for node in nodes):
        yield "each: the total, divided among the processes and threads."
    if any(node.estimated for node in nodes):
        yield "~: estimated from a sample of the elements."


def _node_row(node: Node) -> list[str]:
    first_parameter = node.parameters.partition(",")[0]
    is_divided = node.normalised_seconds != node.total_seconds
    return [
        str(node.id),
        f"{node.name}({first_parameter})" if first_parameter and "=" not in first_parameter else node.name,
        ",".join(map(str, node.inputs)),
        node.location or "",
        units.percent(node.share),
        " x ".join(f"{count}{letter}" for count, letter in ((node.processes, "p"), (node.threads, "t")) if count),
        _mark_estimate(units.duration(node.total_seconds), node),
        _mark_estimate(units.duration(node.normalised_seconds), node) if is_divided else "",
        units.duration(node.min_seconds),
        units.duration(node.mean_seconds),
        units.duration(node.max_seconds),
        units.number(node.elements),
        units.size(node.bytes),
    ]


def _mark_estimate(figure: str, node: Node) -> str:
    return f"~{figure}" if node.estimated else figure


def render_graph_file(report: Report, suffix: str) -> str:
    """Return the text of a graph file with one of GRAPH_SUFFIXES."""
    lines = list(_dot_lines(report) if suffix in (".dot", ".gv") else _mermaid_lines(report))
    if suffix == ".md":
        lines = ["```mermaid", *lines, "```"]
    return "\n".join(lines) + "\n"


def _mermaid_lines(report: Report) -> Iterator[str]:
    yield f"%% {_SIGNATURE}"
    yield "flowchart TD"
    yield "  classDef worst stroke:#c00,stroke-width:3px"
    for number, loader in enumerate(drawn_loaders(report)):
        worst = worst_node(loader.graph)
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
    for number, loader in enumerate(drawn_loaders(report)):
        worst = worst_node(loader.graph)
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
    return list(filter(None, (node_label(node), node.location, describe_concurrency(node), share)))


def _edges(loader: Loader) -> list[tuple[Node, int]]:
    """Pair each node with the id of the node that reads it, or of the loop."""
    consumer_ids = {input_id: node.id for node in loader.graph for input_id in node.inputs}
    return [(node, consumer_ids.get(node.id, _LOOP_ID)) for node in loader.graph]
