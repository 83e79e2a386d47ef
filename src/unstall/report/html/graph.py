"""A loader's graph, from the sources down to the loop, shaded by each node's share of the wait."""

from __future__ import annotations

from collections.abc import Sequence

from unstall.analysis.result import Node
from unstall.common import units
from unstall.report import graph_text
from unstall.report.html import blocks
from unstall.report.html.markup import Html, joined, tag

_MAX_DRAWN, _MAX_ROWS = 200, 200


def render(graph: Sequence[Node]) -> Html:
    """With its table of nodes, which is all that a very large graph gets."""
    table = blocks.render(graph_text.table(graph, _MAX_ROWS if len(graph) > _MAX_ROWS else None))
    if len(graph) > _MAX_DRAWN:
        return joined(blocks.hint(f"Its {len(graph):,} nodes are too many to draw. These wait most."), table)
    worst, drawn = graph_text.worst(graph), dict[int, Html]()

    def above(inputs: Sequence[int]) -> Html:
        branches = [drawn.pop(one) for one in inputs if one in drawn]
        if len(branches) < 2:
            return joined(branches)
        return joined(tag("div.branches", (tag("div.branch", one) for one in branches)), tag("div.edge"))

    for node in graph:
        drawn[node.id] = joined(above(node.inputs), _node(node, node is worst), tag("div.edge", node.structure))
    drawing = tag("div.scroll", tag("div.graph", above(list(drawn)), tag("div.loop", "the loop")))
    return joined(drawing, blocks.folded("Times of each node", table)) if graph else Html()


def _node(node: Node, is_worst: bool) -> Html:
    facts = ", ".join(filter(None, (node.location, graph_text.concurrency(node))))
    share = tag("b", units.percent(node.share)) if node.share is not None else tag("small", "not timed")
    name = tag("strong", node.name), node.parameters and f"({node.parameters})"
    return tag(
        "div.node" + ".worst" * is_worst,
        tag("small", str(node.id)),
        tag("span", name, " ", tag("small", facts)),
        share,
        style=f"--share:{node.share or 0:.1%}",
    )
