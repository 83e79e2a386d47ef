"""Helpers for the tests of pipeline graphs: plant one in a run, and read one from a report."""

import subprocess
import sys

from support import profile
from synthetic import MS, Synthetic

import unstall
from unstall.api.rendering import render_as
from unstall.report.pipeline import graph_document, node_label
from unstall.runfile import layout


class PlantedGraph(Synthetic):
    """A run with one loader, whose nodes are given by their paths from the loop, such as `batch/map`."""

    def __init__(self, folder, name="Images", first_wait=10):
        super().__init__(folder)
        self.loader = self.source(name)
        self.epoch(self.loader, [first_wait] + [10] * 9, step=1)

    def node(self, path, each=0, elements=100, timed=None, first=None, blocked=0, overhead=0, size=None, **fields):
        """Add a node that takes `each` milliseconds for an element, of which it is `blocked` on others for so many."""
        node_id, slots, timed = next(self.ids), path.split("/"), elements if timed is None else timed
        self.writer.event(
            "operation", **{"id": node_id, "source": self.loader, "path": slots, "name": slots[-1], **fields}
        )
        longest = (first or each) if timed else 0
        busy_and_blocked = ((each - blocked) * timed, blocked * timed) if fields.get("waits") else (0, 0)
        times = (each * max(timed - 1, 0) + longest, min(each, longest), longest, *busy_and_blocked)
        sizes = (0, 0) if size is None else (2, 2 * size)
        self.writer.add(layout.FLOW, self.now, node_id, elements, timed, *(round(ms * MS) for ms in times), *sizes)
        self.writer.add(layout.FLOW, self.now, node_id, 0, 0, overhead * MS, 0, 0, 0, 0, 0, 0)
        return self

    def report(self):
        return unstall.load(self.close())

    def nodes(self):
        return nodes_by_name(self.report().loaders[0])


def profile_beside_plain(folder, *command):
    """Profile a program while it also runs without unstall, and assert that both print the same."""
    for name in ("plain", "profiled"):
        (folder / name).mkdir(parents=True)
    with subprocess.Popen([sys.executable, *command], cwd=folder / "plain", stdout=subprocess.PIPE, text=True) as plain:
        outcome = profile(folder / "run", *command, cwd=folder / "profiled")
        printed, _ = plain.communicate()
    assert (printed, plain.returncode) == (outcome.stdout, 0), f"without unstall:\n{printed}\nwith:\n{outcome.stdout}"
    return outcome


def nodes_by_name(loader):
    return {node.name: node for node in loader.graph}


def nodes_by_label(loader):
    return {node_label(node): node for node in loader.graph}


def outline(graph):
    """Return the graph as nested calls, such as `batch(zip(images, labels))`."""
    texts = {}
    for node in graph:
        inputs = ", ".join(texts.pop(input_id) for input_id in node.inputs)
        texts[node.id] = f"{node.name}({inputs})" if inputs else node.name
    return " + ".join(texts.values())


def graph_text(report, width=120):
    return render_as(graph_document(report), "text", width=width, colour=False)


def find_line(program, text):
    """Return a location such as `train.py:7` for the one line of a program that has the text."""
    (number,) = (number for number, line in enumerate(program.read_text().splitlines(), 1) if text in line)
    return f"{program.name}:{number}"
