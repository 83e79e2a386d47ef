"""The pipeline's graph: its arithmetic on planted figures, its drawings, and torch's and generators' nodes."""

import collections
import dataclasses
import itertools
import re
import time

import numpy as np
import pytest
import torch
from graphs import outline
from noise import despite_noise
from pytest import approx
from support import cli
from synthetic import MS, Synthetic
from torch.utils import data

import unstall
from unstall.api.rendering import render_as
from unstall.capture import versions
from unstall.capture.graph import describing, nodes
from unstall.capture.graph.structure import Structure
from unstall.report import graph_files
from unstall.report.pipeline import graph_document
from unstall.runfile import layout

pytestmark = pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")


class Planted(Synthetic):
    """A loader whose nodes are given by their paths from the consumer, such as `batch/map`."""

    def __init__(self, folder, name="Images", first_wait=10):
        super().__init__(folder)
        self.loader = self.source(name)
        self.epoch(self.loader, [first_wait] + [10] * 9, step=1)

    def node(self, path, each=0, elements=100, timed=None, first=None, blocked=0, aside=0, size=None, **fields):
        """`each` is the milliseconds for an element, of which it is `blocked` on other threads for so many."""
        id_, slots, timed = next(self.ids), path.split("/"), elements if timed is None else timed
        self.writer.event("operation", **{"id": id_, "source": self.loader, "path": slots, "name": slots[-1], **fields})
        most = (first or each) * bool(timed)
        own = (each - blocked, blocked) if fields.get("waits") else (0, 0)
        times = (each * max(timed - 1, 0) + most, min(each, most), most, *(part * timed for part in own))
        sizes = (0, 0) if size is None else (2, 2 * size)
        self.writer.add(layout.FLOW, self.now, id_, elements, timed, *(round(ms * MS) for ms in times), *sizes)
        self.writer.add(layout.FLOW, self.now, id_, 0, 0, aside * MS, 0, 0, 0, 0, 0, 0)
        return self

    def report(self):
        return unstall.load(self.close())

    def nodes(self):
        return by_name(self.report())


def by_name(report):
    return {node.name: node for node in report.loaders[0].graph}


def shares(found):
    return {name: node.share for name, node in found.items() if node.share}


def shown(report, width=120):
    return render_as(graph_document(report), "text", width=width, colour=False)


def test_nodes_on_the_loop_s_thread_share_the_wait_by_their_time(tmp_path):
    found = Planted(tmp_path).node("batch", 4, 25).node("batch/map", 7).node("batch/map/read", 2).nodes()
    assert shares(found) == approx({"batch": 0.1, "map": 0.7, "read": 0.2})
    assert (found["map"].total_seconds, found["map"].mean_seconds, found["map"].estimated) == (0.7, 0.007, False)


def test_work_that_a_prefetch_hides_gets_no_blame(tmp_path):
    run = Planted(tmp_path).node("after", 10).node("after/prefetch", 0.1, waits=True)
    found = run.node("after/prefetch/behind", 30, threads=16).nodes()
    assert found["behind"].total_seconds == approx(3 * found["after"].total_seconds)
    assert (found["behind"].normalised_seconds, found["behind"].share) == (approx(3 / 16), 0)
    assert found["after"].share == approx(10 / 10.1)


def test_a_prefetch_passes_its_blocked_time_to_the_nodes_behind_it(tmp_path):
    run = Planted(tmp_path).node("prefetch", 10, blocked=8, waits=True).node("prefetch/map", 12, processes=2)
    found = run.node("prefetch/map/read", 4).nodes()
    assert shares(found) == approx({"prefetch": 0.2, "map": 0.6, "read": 0.2})
    assert (found["read"].processes, found["read"].normalised_seconds) == (2, approx(0.2))


def test_of_lanes_that_run_side_by_side_the_slowest_gets_the_blame(tmp_path):
    run = Planted(tmp_path).node("zip", 5, blocked=5, waits=True).node("zip/wide", 16, threads=8)
    assert shares(run.node("zip/narrow", 5, threads=1).nodes()) == {"narrow": approx(1)}


def test_a_lane_is_not_blamed_for_longer_than_it_worked(tmp_path):
    found = Planted(tmp_path).node("loader", 10, blocked=10, waits=True).node("loader/read", 1, processes=2).nodes()
    assert shares(found) == approx({"loader": 0.9, "read": 0.1})


@pytest.mark.parametrize(("apart", "blamed"), [("threads", "read"), ("processes", "prefetch")])
def test_the_wait_for_the_first_element_is_work_unless_processes_start_in_it(tmp_path, apart, blamed):
    run = Planted(tmp_path).node("prefetch", 0.1, elements=5, first=80, waits=True)
    found = run.node("prefetch/read", 80, elements=5, **{apart: 16}).nodes()
    assert found[blamed].share > 0.99


def test_threads_and_processes_multiply(tmp_path):
    run = Planted(tmp_path).node("mp", 1, blocked=1, waits=True).node("mp/ahead", 2, blocked=2, waits=True, processes=2)
    found = run.node("mp/ahead/map", 8, threads=4).nodes()
    assert (found["map"].processes, found["map"].threads, found["map"].normalised_seconds) == (2, 4, approx(0.1))
    assert shares(found) == {"map": approx(1)}


def test_untimed_elements_are_estimated_without_the_slow_first_one_or_the_set_up(tmp_path):
    run = Planted(tmp_path).node("read", 2, elements=1000, timed=10, first=500, aside=300, size=64)
    node = run.nodes()["read"]
    assert (node.total_seconds, node.mean_seconds) == approx((0.3 + 0.5 + 999 * 0.002, 0.002498))
    assert (node.min_seconds, node.max_seconds, node.bytes, node.estimated) == (0.002, 0.5, 64_000, True)


def test_a_node_that_is_seen_only_in_timed_batches_is_scaled_by_its_consumer(tmp_path):
    found = Planted(tmp_path).node("collate", 1, timed=10).node("collate/rows", 1, 80, counted=False).nodes()
    assert (found["rows"].elements, found["rows"].total_seconds, found["rows"].estimated) == (800, approx(0.8), True)


def test_what_was_not_measured_is_none(tmp_path):
    found = Planted(tmp_path).node("iterator", 1).node("iterator/native", elements=0).nodes()
    figures = dataclasses.asdict(found["native"])
    assert {figures[key] for key in figures if key.endswith(("seconds", "share", "elements", "bytes"))} == {None}
    assert (found["iterator"].share, found["iterator"].bytes) == (1, None)


def test_the_page_draws_branches_and_names_the_line_to_blame(tmp_path):
    run = Planted(tmp_path).node("zip", 1, structure="(int, str)").node("zip/a", 1, timed=9, structure="int", size=8)
    report = run.node("zip/b", 8, structure="str", parameters="n=3", location="train.py:9").report()
    page = shown(report).splitlines()
    assert [line[2:] for line in page[1:10]] == [
        "    [1] a",
        "      │ int  (~100 elements, 800 B)",
        "  ┌───┘",
        "  │ [2] b(n=3)  train.py:9",
        "  │   │ str  (100 elements)",
        "  ├───┘",
        "[3] zip",
        "  │ (int, str)  (100 elements)",
        "the loop",
    ]
    assert page[12].split()[:4] == ["2", "b", "train.py:9", "80%"]
    assert "80% of the wait is for [2] b(n=3), at train.py:9." in shown(report)
    assert max(map(len, shown(report, width=50).splitlines())) <= 50


def test_a_slow_start_is_named_beside_the_shares(tmp_path):
    run = Planted(tmp_path, first_wait=3000).node("loader", 1, blocked=1, waits=True)
    page = shown(run.node("loader/read", 2, processes=2).report())
    assert "The first batch took 3.0 s" in page and "Once they run, 100% of the wait is for [1] read." in page


def test_a_share_that_rests_on_one_element_is_said_to(tmp_path):
    pause, even = (Planted(tmp_path / str(ms)).node("top", 1).node("top/read", 2, first=ms) for ms in (802, 2))
    assert "One element took 802 ms of that node's 1.0 s." in shown(pause.report())
    assert "One element" not in shown(even.report())


def test_a_function_that_was_pickled_by_value_keeps_its_file():
    namespace = {"__file__": "/project/train.py"}
    exec(compile("\ndef blur(image): pass", "<dynamic-code>", "exec"), namespace)
    assert describing.location(namespace["blur"]) == "train.py:2"


AWKWARD = 'a"]; x --> y \\N <b>#35;&amp;`\n%% end\x1b[31m'


@pytest.fixture
def awkward(tmp_path):
    words = dict.fromkeys(("name", "parameters", "location", "structure"), AWKWARD)
    return Planted(tmp_path / "run", AWKWARD).node("top", 1, **words).node("top/read", 2).report()


def test_mermaid_keeps_a_user_s_text_inside_its_label(awkward):
    text = graph_files.render(awkward, ".mmd")
    assert re.sub(r'"(?:[\w ,.:=()/-]|#\d+;|<br>)*"', "T", text).split("\n")[3:] == [
        *("  subgraph g0 [T]", "    g0n1[T]:::worst", "    g0n2[T]", "    g0n0([T])"),
        *("    g0n1 --> g0n2", "    g0n2 -->|T| g0n0", "  end", ""),
    ]
    label = re.sub(r"#(\d+);", lambda code: chr(int(code[1])), text.split('|"')[1].split('"|')[0])
    assert label == re.sub("[\n\x1b]", "?", AWKWARD) and "#27;" not in text


def test_dot_keeps_a_user_s_text_inside_its_label(awkward):
    text = graph_files.render(awkward, ".dot")
    assert re.sub(r'"(?:[^"\\\n]|\\["\\n])*"', "T", text).split("\n")[3:] == [
        *("  subgraph cluster_0 {", "    label=T;", "    g0n1 [label=T, color=red, penwidth=3];"),
        *("    g0n2 [label=T];", "    g0n0 [label=T, shape=oval];"),
        *("    g0n1 -> g0n2 [label=T];", "    g0n2 -> g0n0 [label=T];", "  }", "}", ""),
    ]
    assert "&amp;amp;" in text


def test_the_terminal_gets_no_control_codes_from_a_user_s_text(awkward):
    assert "\x1b" not in shown(awkward) and "x --> y" in shown(awkward)


@pytest.mark.parametrize("name", ["graph.md", "graph.mmd", "graph.dot"])
def test_a_file_is_replaced_only_if_unstall_drew_it_or_with_force(tmp_path, awkward, name):
    (path := tmp_path / name).write_text("my notes")
    command = ("report", tmp_path / "run", "--graph", path)
    assert "--force" in cli(*command).stderr and path.read_text() == "my notes"
    assert [cli(*command, "--force").returncode, cli(*command).returncode] == [0, 0]
    assert "g0n2" in path.read_text()


def test_the_command_takes_a_file_or_none(tmp_path, awkward):
    assert "the loop" in cli("report", "--graph", "run", cwd=tmp_path).stdout
    assert cli("report", "run", "--graph", "graph.md", cwd=tmp_path).returncode == 0
    assert (tmp_path / "graph.md").read_text().startswith("```mermaid\n")
    for file, status, words in [("graph.png", 2, ".dot"), ("graph", 2, ".dot"), ("no/graph.dot", 1, "Cannot write")]:
        done = cli("report", "run", "--graph", file, cwd=tmp_path)
        assert done.returncode == status and words in done.stderr and "Traceback" not in done.stderr


def test_a_pipe_gets_every_column_and_a_narrow_screen_keeps_the_times(tmp_path):
    run = Planted(tmp_path).node("prefetch", 1, blocked=1, waits=True, location="a/long/way/to/train.py:100")
    report = run.node("prefetch/decode_and_resize", 8, threads=16, processes=2, size=64).report()
    header = " ".join(cli("report", tmp_path, "--graph", env={"COLUMNS": ""}).stdout.splitlines()[7].split())
    assert header == "node inputs at wait runs in total each min mean max elements bytes"
    assert re.search("wait +runs in +total +each +min +mean +max\n", shown(report, width=84))


def test_a_run_without_a_graph_says_so_and_writes_no_file(tmp_path):
    report = Planted(tmp_path / "run").report()
    assert shown(report).startswith("No graph.")
    assert "no graph" in cli("report", "run", "--graph", "graph.dot", cwd=tmp_path).stderr
    assert not (tmp_path / "graph.dot").exists()


Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Clip:
    frames: object


class Touchy:
    def __getattribute__(self, name):
        raise AssertionError(f"{name} was read")


@pytest.mark.parametrize(
    ("elements", "text", "size"),
    [
        ([{"image": torch.zeros(32, 3, 4, 4, dtype=torch.uint8)}], '{"image": uint8[32,3,4,4]}', 1536),
        ([np.zeros((2, 3)), np.zeros((2, 5))], "float64[2,?]", 64),
        ([(np.float32(1),)], "(float32,)", 4),
        ([["private", b"abc", None]], "[str, bytes[3], None]", 10),
        ([list(range(100))], "[100 x int]", 800),
        ([Pair(1, Clip(np.zeros(2, bool)))], "Pair(left=int, right=Clip(frames=bool[2]))", 10),
        ([dict.fromkeys("abcdefghijklmnopqrstuvwxyz", 1)], "{26 fields}", 208),
        ([np.array([None])], "object[1]", None),
        ([torch.eye(3).to_sparse()], "float32[3,3]", None),
        ([(Touchy(), 1)], "(Touchy, int)", None),
    ],
)
def test_an_element_s_structure_and_size(elements, text, size):
    structure = Structure()
    for element in elements:
        structure.add(element)
    assert (structure.text, structure.bytes / structure.sized if structure.sized else None) == (text, size)


def test_an_element_without_end_is_cut_short():
    endless = {}
    endless.update({letter * 1000: endless for letter in "abcdefghij"})
    (structure := Structure()).add(endless)
    assert len(structure.text) <= 400 and structure.text.endswith("...") and not structure.sized


def test_of_a_user_s_settings_only_numbers_are_kept():
    crop = Clip(None)
    vars(crop).update(size=(224,), p=0.5, flip=True, token="secret", seed=3, _cache=1, table=list(range(9)))
    assert describing.parameters(crop) == "size=(224,), p=0.5, flip=True"


def test_a_node_s_time_is_its_own_and_a_filter_pays_for_what_it_drops(monkeypatch):
    clock = [0]
    monkeypatch.setattr(nodes, "monotonic_ns", lambda: clock[0])
    monkeypatch.setattr(nodes.budget, "calls", 1000)
    keep = nodes.Tree().root.input("0", "keep")
    read = keep.input("0", "read")

    def spend(nanoseconds, result):
        clock[0] += nanoseconds
        return result

    keep.run(spend, 1000, None)
    for number in range(1, 7):
        keep.call(lambda number: spend(5, read.call(spend, 20, number) if number % 3 == 0 else None), number)
    assert (keep.elements, keep.nanoseconds, keep.aside, keep.take_extremes()) == (2, 30, 1000, (15, 15))
    assert (read.elements, read.nanoseconds) == (2, 40)


class Rows(data.Dataset):
    def __init__(self, count, seconds=0):
        self.count, self.seconds = count, seconds

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        if self.seconds:
            time.sleep(self.seconds)
        return torch.full((3,), index, dtype=torch.int16)


class Remote(Rows):
    pass


class Labels(Rows):
    def __getitems__(self, indices):
        return list(indices)


class Stream(data.IterableDataset):
    def __iter__(self):
        return iter(range(4))


def pad(items):
    time.sleep(0.02)
    return data.default_collate(items)


def record(folder, *loaders):
    with unstall.record(folder) as recording:
        batches = [batch for loader in loaders for batch in loader]
    return recording.report(), batches


@pytest.mark.parametrize("workers", [0, 2])
@despite_noise
def test_torch_s_containers_and_collate(tmp_path, workers):
    images = data.ConcatDataset([data.Subset(Remote(99, 0.02), range(24)), Rows(24)])
    both, seeded = data.StackDataset(image=images, label=Rows(48)), torch.Generator()
    loader = data.DataLoader(both, 6, shuffle=True, generator=seeded, collate_fn=pad, num_workers=workers)
    state = seeded.get_state()
    report, batches = record(tmp_path, loader)
    graph, found = report.loaders[0].graph, by_name(report)
    assert outline(graph) == "DataLoader(pad(StackDataset(ConcatDataset(Subset(Remote), Rows), Rows)))"
    assert [node.elements for node in graph] == [24, 24, 24, 48, 48, 48, 8, 8]
    assert [node.processes for node in graph] == [workers or None] * 7 + [None]
    assert (found["pad"].structure, found["pad"].bytes) == ('{"image": int16[6,3], "label": int16[6,3]}', 8 * 72)
    assert found["pad"].location.endswith(f"test_graph.py:{pad.__code__.co_firstlineno}")
    assert (found["Remote"].parameters, found["Subset"].parameters) == ("count=99, seconds=0.02", "length=24")
    assert max(graph, key=lambda node: node.share).name == "Remote"
    assert found["Remote"].share / found["pad"].share == approx(3, rel=0.3)
    assert sum(node.share for node in graph) == approx(1)
    assert all(node.min_seconds <= node.mean_seconds <= node.max_seconds for node in graph)
    seeded.set_state(state)
    assert [batch["image"].tolist() for batch in batches] == [batch["image"].tolist() for batch in loader]


def test_a_dataset_that_reads_whole_batches_still_does(tmp_path):
    report, batches = record(tmp_path, data.DataLoader(data.Subset(Labels(9), [8, 6, 4, 2]), 2))
    assert [batch.tolist() for batch in batches] == [[8, 6], [4, 2]]
    assert (by_name(report)["Labels"].elements, by_name(report)["Labels"].structure) == (4, "int")


def test_cheap_items_are_sampled_and_their_count_estimated(tmp_path):
    found = by_name(record(tmp_path, data.DataLoader(range(60_000), 20, collate_fn=sum))[0])
    assert (found["sum"].elements, found["range"].elements, found["range"].estimated) == (3000, 60_000, True)


def test_one_line_s_loaders_with_other_settings_are_drawn_apart(tmp_path):
    report, _ = record(tmp_path / "once", data.DataLoader(Rows(8), 2))
    rebuilt = (data.DataLoader(Rows(8), size) for size in (2, 4, 2))
    with unstall.record(tmp_path / "rebuilt") as recording:
        assert len(list(itertools.chain.from_iterable(rebuilt))) == 10
    tops = [node for node in recording.report().loaders[0].graph if node.name == "DataLoader"]
    assert [(node.parameters, node.elements) for node in tops] == [("batch_size=2", 8), ("batch_size=4", 2)]
    assert "one after another" in shown(recording.report()) and "one after another" not in shown(report)


def test_many_datasets_of_one_class_are_one_node(tmp_path):
    report, _ = record(tmp_path, data.DataLoader(data.ConcatDataset([Rows(1) for _ in range(1000)]), 100))
    assert outline(report.loaders[0].graph) == "DataLoader(default_collate(ConcatDataset(Rows)))"
    assert (by_name(report)["Rows"].elements, by_name(report)["Rows"].parameters[:11]) == (1000, "among 1,000")


@pytest.mark.parametrize(("levels", "width", "limit"), [(100, 1, nodes.MAX_DEPTH), (4, 6, nodes.MAX_NODES)])
def test_a_graph_too_deep_or_too_large_is_cut_with_a_note(tmp_path, levels, width, limit):
    dataset = Rows(2)
    for _ in range(levels):
        dataset = data.ConcatDataset([dataset] * width)
    report, batches = record(tmp_path, data.DataLoader(dataset, 2 * width))
    assert torch.cat(batches)[:, 0].tolist() == [0, 1] * width**levels
    assert len(report.loaders[0].graph) == limit and "A graph was cut" in shown(report)


@pytest.fixture
def future_torch(monkeypatch):
    monkeypatch.setattr(torch, "__version__", "9.1.0")
    versions.is_known.cache_clear()
    yield
    versions.is_known.cache_clear()


def test_an_unknown_version_has_waits_and_stages_and_a_note(tmp_path, future_torch):
    report, _ = record(tmp_path, data.DataLoader(range(100), 4, collate_fn=pad))
    assert (report.loaders[0].graph, report.loaders[0].samples, report.loaders[0].stages[0].name) == ((), 100, "pad")
    assert "the program has 9.1.0" in " ".join(shown(report).split())


def test_a_chain_of_streams_is_one_node_at_the_line_that_makes_it(tmp_path):
    with unstall.record(tmp_path) as recording:
        assert len(list(data.DataLoader(data.ChainDataset([Stream(), Stream()]), 2))) == 4
    chain = by_name(recording.report())["ChainDataset"]
    assert (chain.elements, chain.inputs, chain.location.partition(":")[0]) == (8, (), "test_graph.py")


GENERATORS = """
    import time

    def read(count):
        yield from range(count)

    def decode(rows):
        for row in rows:
            time.sleep(0.01)
            yield [row] * 3

    def batches(size):
        rows = zip(decode(read(40)), read(40))
        while batch := [row for _, row in zip(range(size), rows)]:
            yield batch

    def echo():
        try:
            while True:
                print((yield))
        finally:
            print("closed")

    print([batch[0] for batch in batches(8)])
    next(listener := echo())
    listener.send("sent")
    listener.close()
"""


def test_source_draws_the_generators_behind_it(run_source):
    outcome = run_source(GENERATORS, options=["--source", "batches"])
    assert outcome.stdout.splitlines() == [str([([row] * 3, row) for row in range(0, 40, 8)]), "sent", "closed"]
    (loader,) = outcome.report.loaders
    assert outline(loader.graph) == "batches(decode(read), read)"
    worst = max(loader.graph, key=lambda node: node.share)
    assert (worst.name, worst.location, worst.elements) == ("decode", "train.py:6", 40)
    assert (loader.graph[0].parameters, worst.structure) == ("count=40", "[int, int, int]")
