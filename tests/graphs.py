"""What the tests of graphs share."""

import subprocess
import sys

from support import profile

from unstall.report.pipeline import node_label


def profile_beside_plain(folder, *command):
    """Profile a program while it also runs without unstall. Both must print the same."""
    for name in ("plain", "profiled"):
        (folder / name).mkdir(parents=True)
    with subprocess.Popen([sys.executable, *command], cwd=folder / "plain", stdout=subprocess.PIPE, text=True) as plain:
        outcome = profile(folder / "run", *command, cwd=folder / "profiled")
        printed = plain.communicate()[0]
    assert (printed, plain.returncode) == (outcome.stdout, 0), f"without unstall:\n{printed}\nwith:\n{outcome.stdout}"
    return outcome


def outline(graph):
    """Such as `batch(zip(images, labels))`."""
    words = {}
    for node in graph:
        words[node.id] = node.name + (f"({', '.join(words.pop(one) for one in node.inputs)})" if node.inputs else "")
    return " + ".join(words.values())


def by_label(loader):
    return {node_label(node): node for node in loader.graph}


def worst(loader):
    return max(loader.graph, key=lambda node: node.share or 0)


def place(program, words):
    """`train.py:7`, for the line that has the words."""
    (number,) = (at for at, line in enumerate(program.read_text().splitlines(), 1) if words in line)
    return f"{program.name}:{number}"
