"""The nodes of torch's DataLoader, recorded from real loaders."""

import itertools
import time

import pytest
import torch
from graphs import graph_text, nodes_by_name, outline
from pytest import approx
from torch.utils import data

import unstall
from unstall.capture.adapters import torch_graph
from unstall.capture.graph import nodes
from unstall.capture.inspection.versions import is_known_version

pytestmark = pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")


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
    time.sleep(0.002)
    return data.default_collate(items)


def record(folder, loader):
    """Read a loader under a recording. Return the report and the batches."""
    with unstall.record(folder) as recording:
        batches = list(loader)
    return recording.report(), batches


@pytest.mark.parametrize("workers", [0, 2])
def test_each_container_dataset_and_collate_function_is_a_node(tmp_path, workers):
    images = data.ConcatDataset([data.Subset(Remote(99, 0.003), range(24)), Rows(24)])
    both, generator = data.StackDataset(image=images, label=Rows(48)), torch.Generator()
    loader = data.DataLoader(both, 6, shuffle=True, generator=generator, collate_fn=pad, num_workers=workers)
    state = generator.get_state()
    report, batches = record(tmp_path, loader)
    graph, by_name = report.loaders[0].graph, nodes_by_name(report.loaders[0])
    assert outline(graph) == "DataLoader(pad(StackDataset(ConcatDataset(Subset(Remote), Rows), Rows)))"
    assert [node.elements for node in graph] == [24, 24, 24, 48, 48, 48, 8, 8]
    assert [node.processes for node in graph] == [workers or None] * 7 + [None]
    assert (by_name["pad"].structure, by_name["pad"].bytes) == ('{"image": int16[6,3], "label": int16[6,3]}', 8 * 72)
    assert by_name["pad"].location == f"test_torch_graph.py:{pad.__code__.co_firstlineno}"
    assert [by_name[name].parameters for name in ("Remote", "Subset", "ConcatDataset", "StackDataset")] == [
        *("count=99, seconds=0.003", "length=24", "length=48", "length=48")
    ]
    assert by_name["Remote"].min_seconds >= 0.003 and by_name["pad"].min_seconds >= 0.002
    assert sum(node.share for node in graph) == approx(1)
    assert all(node.min_seconds <= node.mean_seconds <= node.max_seconds for node in graph)
    generator.set_state(state)
    assert [batch["image"].tolist() for batch in batches] == [batch["image"].tolist() for batch in loader]


def test_a_dataset_that_reads_whole_batches_still_does(tmp_path):
    report, batches = record(tmp_path, data.DataLoader(data.Subset(Labels(9), [8, 6, 4, 2]), 2))
    assert [batch.tolist() for batch in batches] == [[8, 6], [4, 2]]
    assert (
        nodes_by_name(report.loaders[0])["Labels"].elements,
        nodes_by_name(report.loaders[0])["Labels"].structure,
    ) == (4, "int")


def test_cheap_items_are_sampled_and_their_count_estimated(tmp_path):
    by_name = nodes_by_name(record(tmp_path, data.DataLoader(range(60_000), 20, collate_fn=sum))[0].loaders[0])
    assert (by_name["sum"].elements, by_name["range"].elements, by_name["range"].estimated) == (3000, 60_000, True)


def test_one_line_s_loaders_with_other_settings_are_drawn_apart(tmp_path):
    report, _ = record(tmp_path / "once", data.DataLoader(Rows(8), 2))
    rebuilt = (data.DataLoader(Rows(8), size) for size in (2, 4, 2))
    with unstall.record(tmp_path / "rebuilt") as recording:
        assert len(list(itertools.chain.from_iterable(rebuilt))) == 10
    loader_nodes = [node for node in recording.report().loaders[0].graph if node.name == "DataLoader"]
    assert [(node.parameters, node.elements) for node in loader_nodes] == [("batch_size=2", 8), ("batch_size=4", 2)]
    assert "one after another" in graph_text(recording.report()) and "one after another" not in graph_text(report)


def test_many_datasets_of_one_class_are_one_node(tmp_path):
    report, _ = record(tmp_path, data.DataLoader(data.ConcatDataset([Rows(1) for _ in range(1000)]), 100))
    assert outline(report.loaders[0].graph) == "DataLoader(default_collate(ConcatDataset(Rows)))"
    assert (
        nodes_by_name(report.loaders[0])["Rows"].elements,
        nodes_by_name(report.loaders[0])["Rows"].parameters[:11],
    ) == (1000, "among 1,000")


@pytest.mark.parametrize(
    ("levels", "width", "limit"),
    [(100, 1, nodes.MAX_DEPTH), pytest.param(3, 8, nodes.MAX_NODES, marks=pytest.mark.slow)],
)
def test_a_graph_too_deep_or_too_large_is_cut_with_a_note(tmp_path, levels, width, limit):
    dataset = Rows(2)
    for _ in range(levels):
        dataset = data.ConcatDataset([dataset] * width)
    report, batches = record(tmp_path, data.DataLoader(dataset, 2 * width))
    assert torch.cat(batches)[:, 0].tolist() == [0, 1] * width**levels
    assert len(report.loaders[0].graph) == limit and "A graph was cut" in graph_text(report)


@pytest.fixture
def future_torch(monkeypatch):
    monkeypatch.setattr(torch, "__version__", "9.1.0")
    is_known_version.cache_clear()
    yield
    is_known_version.cache_clear()


def test_an_unknown_version_has_waits_and_a_note_but_no_graph(tmp_path, future_torch):
    report, _ = record(tmp_path, data.DataLoader(range(100), 4, collate_fn=pad))
    assert (report.loaders[0].graph, report.loaders[0].samples) == ((), 100)
    assert report.loaders[0].wait_seconds >= 25 * 0.002
    assert "the program has 9.1.0" in " ".join(graph_text(report).split())


def test_a_chain_of_streams_is_one_node_at_the_line_that_makes_it(tmp_path):
    with unstall.record(tmp_path) as recording:
        assert len(list(data.DataLoader(data.ChainDataset([Stream(), Stream()]), 2))) == 4
    chain = nodes_by_name(recording.report().loaders[0])["ChainDataset"]
    assert (chain.elements, chain.inputs, chain.location.partition(":")[0]) == (8, (), "test_torch_graph.py")


@pytest.mark.parametrize(
    ("options", "shuffled"),
    [
        ({}, False),
        ({"shuffle": True}, True),
        ({"sampler": data.WeightedRandomSampler([1], 1)}, True),
        ({"sampler": data.DistributedSampler(range(4), 2, 0, shuffle=False)}, False),
        ({"batch_sampler": data.BatchSampler(data.RandomSampler(range(4)), 2, False)}, True),
        ({"sampler": [2, 0]}, None),
    ],
)
def test_shuffling_is_read_from_the_samplers(options, shuffled):
    loader = data.DataLoader(data.Subset(Rows(4), range(4)), **options)
    assert (torch_graph.is_shuffled(loader), torch_graph.dataset_name(loader)) == (shuffled, "Rows")
