"""A loader's graph and its table of nodes, as a page."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from unstall.analysis.result import Loader, Node, Report
from unstall.common import units
from unstall.report.page import Block, Drawing, Grid, Heading, Page

_MAX_LOADERS = 8
_SLOW_START = 0.25  # of the whole wait
_ONE_OFF = 0.5  # of a node's total
_APART = "p: processes. t: threads. Their reader's total has the wait for them; the blame is passed on."
_COLUMNS = ("", "node", "inputs", "at", "wait", "runs in", "total", "each", "min", "mean", "max", "elements", "bytes")
_WORDS = ("node", "inputs", "at", "runs in")
# The order in which columns go when room is short. Under a drawing, those that it repeats go first.
_SPARE = ("at", "min", "max", "each", "bytes", "inputs", "elements", "mean")
_SPARE_UNDER_DRAWING = ("at", "bytes", "elements", "inputs", "min", "max", "each", "mean")


def of_report(report: Report) -> Page:
    """Of each loader on one rank: the one that waits most."""
    page: Page = []
    for loader in drawn(report):
        waited = f"waited {units.duration(loader.wait_seconds)} for {units.count(loader.batches, 'batch', 'batches')}"
        about = ", ".join(filter(None, (loader.location, waited)))
        page += [Heading(title(loader, report), about), Drawing(drawing(loader.graph))]
        page += [*_table(loader.graph, None, _SPARE_UNDER_DRAWING), *_remarks(loader)] if loader.batches else []
    if left_out := len(_with_graphs(report)[_MAX_LOADERS:]):
        page.append(f"In --json: {units.count(left_out, 'more loader')}.")
    if not page:
        page = [
            Heading("No graph.", "No loader that unstall can look into was seen." if report.loaders else report.reason)
        ]
    return page + [f"Note: {note}" for note in report.notes if not note.startswith("Not checked")]


def _remarks(loader: Loader) -> Iterator[str]:
    graph, first = loader.graph, loader.first_batch_seconds or 0
    untimed = sum(node.total_seconds is None for node in graph)
    if len(ends := _ends(graph)) > 1:
        yield f"The same lines made these {len(ends)} pipelines, and the loop read them one after another."
    if untimed:
        yield f"Without a row, as no time was measured: {untimed} of the {len(graph)} nodes."
    starts_slowly = any(node.processes for node in graph) and first > _SLOW_START * (loader.wait_seconds or math.inf)
    if starts_slowly:
        yield f"The first batch took {units.duration(first)}, with the start of the processes. That is in no share."
    if (node := worst(graph)) is not None and len(graph) - untimed > 1:
        place = f", at {node.location}" if node.location else ""
        when = "Once they run, " * starts_slowly
        yield f"{when}{units.percent(node.share)} of the wait is for [{node.id}] {label(node)}{place}."
        if _is_one_off(node):
            yield (
                f"One element took {units.duration(node.max_seconds)} of that node's "
                f"{units.duration(node.total_seconds)}. It may be a start-up or a garbage collection, "
                "which a longer run would dilute."
            )


def _is_one_off(node: Node) -> bool:
    return (node.elements or 0) > 2 and (node.max_seconds or 0) > _ONE_OFF * (node.total_seconds or math.inf)


def worst(graph: Sequence[Node]) -> Node | None:
    """The node with the largest share of the wait."""
    return max((node for node in graph if node.share), key=lambda node: node.share or 0, default=None)


def _ends(graph: Sequence[Node]) -> list[int]:
    fed = {one for node in graph for one in node.inputs}
    return [node.id for node in graph if node.id not in fed]


def drawn(report: Report) -> list[Loader]:
    """The loaders that have a graph, each on the rank where it waits most."""
    return _with_graphs(report)[:_MAX_LOADERS]


def _with_graphs(report: Report) -> list[Loader]:
    chosen: dict[tuple[object, ...], Loader] = {}
    for loader in (loader for loader in report.loaders if loader.graph):
        known = chosen.setdefault(key := (loader.name, loader.location, loader.role), loader)
        if known.rank == loader.rank and known is not loader:
            chosen[(*key, id(loader))] = loader
        elif (loader.wait_seconds or 0) > (known.wait_seconds or 0):
            chosen[key] = loader
    return list(chosen.values())


def title(loader: Loader, report: Report) -> str:
    """Such as `Images (train, rank 1)`."""
    rank = f", rank {loader.rank}" if any(other.rank for other in report.loaders) else ""
    return f"{loader.name} ({loader.role}{rank})"


def label(node: Node) -> str:
    """Its name with its parameters."""
    return f"{node.name}({node.parameters})" if node.parameters else node.name


def concurrency(node: Node) -> str:
    """`2 processes x 16 threads`, or nothing for a node on the consumer's thread."""
    counts = ((node.processes, "process", "processes"), (node.threads, "thread", "threads"))
    return " x ".join(units.count(count, one, many) for count, one, many in counts if count)


def drawing(graph: Sequence[Node]) -> list[str]:
    """From the sources down to the consumer. The branches of a mix or a zip stand above it, each closed off."""
    by_id = {node.id: node for node in graph}
    drawn_lines: dict[int, list[str]] = {}

    def joined(inputs: Sequence[int]) -> list[str]:
        branches = [[*drawn_lines.pop(one), f"  │ {_edge(by_id[one])}".rstrip()] for one in inputs]
        if len(branches) < 2:
            return [line for branch in branches for line in branch]
        lines = [f"    {line}" for line in branches[0]] + ["  ┌───┘"]
        for branch in branches[1:]:
            lines += [f"  │ {line}" for line in branch] + ["  ├───┘"]
        return lines

    for node in graph:
        facts = (f"[{node.id}] {label(node)}", node.location, concurrency(node) and f"in {concurrency(node)}")
        drawn_lines[node.id] = [*joined(node.inputs), "  ".join(filter(None, facts))]
    return [*joined(_ends(graph)), "the loop"]


def _edge(node: Node) -> str:
    """What it hands on, and how much of it."""
    count = None if node.elements is None else "~" * node.estimated + units.count(node.elements, "element")
    amounts = ", ".join(filter(None, (count, None if node.bytes is None else units.size(node.bytes))))
    return "  ".join(filter(None, (node.structure, amounts and f"({amounts})")))


def table(graph: Sequence[Node], limit: int | None = None) -> list[Block]:
    """Most to blame first. With a `limit` on the rows, it has no legend."""
    return _table(graph, limit, _SPARE)


def _table(graph: Sequence[Node], limit: int | None, spare: Sequence[str]) -> list[Block]:
    timed = sorted((node for node in graph if node.total_seconds is not None), key=lambda node: -(node.share or 0))
    rows = [_row(node) for node in timed[:limit]]
    legend = []
    if any(node.threads or node.processes for node in timed):
        legend.append(_APART)
    if any(node.normalised_seconds != node.total_seconds for node in timed):
        legend.append("each: the total, divided among the processes and threads.")
    if any(node.estimated for node in timed):
        legend.append("~: estimated from a sample of the elements.")
    grid = Grid(_COLUMNS, rows, left=tuple(map(_COLUMNS.index, _WORDS)), extra=tuple(map(_COLUMNS.index, spare)))
    return [grid, *(legend if limit is None else [])] if rows else []


def _row(node: Node) -> list[str]:
    about = "~" * node.estimated
    apart = " x ".join(f"{count}{unit}" for count, unit in ((node.processes, "p"), (node.threads, "t")) if count)
    times = [units.duration(seconds) for seconds in (node.min_seconds, node.mean_seconds, node.max_seconds)]
    subject = node.parameters.partition(",")[0]
    return [
        *(str(node.id), node.name if not subject or "=" in subject else f"{node.name}({subject})"),
        *(",".join(map(str, node.inputs)), node.location or "", units.percent(node.share), apart),
        about + units.duration(node.total_seconds),
        about + units.duration(node.normalised_seconds) if node.normalised_seconds != node.total_seconds else "",
        *times,
        *(units.number(node.elements), units.size(node.bytes)),
    ]
