import copy
import itertools
import multiprocessing
import time

import numpy as np
import pytest
import torch
from noise import despite_noise
from pytest import approx
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

import unstall
from unstall.runfile.codes import CallKind
from unstall.runfile.reader import read_run

pytestmark = pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
either = pytest.mark.parametrize("workers", [0, 2])


def load(index, seconds):
    time.sleep(seconds)
    return torch.full((3,), index)


class Rows(Dataset):
    def __init__(self, count=50, seconds=0.0):
        self.count, self.seconds = count, seconds

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return load(index, self.seconds)


class Stream(IterableDataset):
    def __iter__(self):
        worker = get_worker_info()
        return (load(index, 0) for index in range(50)[worker.id if worker else 0 :: 2 if worker else 1])


def opaque(items):
    return object


def slow_collate(items):
    time.sleep(0.02)
    return torch.stack(items)


def counts(report):
    return [(loader.batches, loader.samples, loader.epoch_count) for loader in report.loaders]


@either
@pytest.mark.parametrize("dataset", [Rows, Stream])
@pytest.mark.parametrize(
    "collate",
    [None, opaque, lambda items: torch.stack(items).T, lambda items: torch.cat(items)[None]],
    ids=["default", "opaque", "time-major", "packed"],
)
def test_samples_are_exact(recorded, workers, dataset, collate):
    report = recorded(lambda: list(DataLoader(dataset(), 8, num_workers=workers, collate_fn=collate)))
    assert [(loader.name, loader.samples) for loader in report.loaders] == [(dataset.__name__, 50)]
    assert [note for note in report.notes if not note.startswith(("Not checked", "Other programs"))] == []


@either
def test_a_collate_function_that_drops_samples(recorded, workers):
    def drop(items):
        return torch.stack([item for item in items if item[0] % 10])

    assert recorded(lambda: list(DataLoader(Rows(), 8, num_workers=workers, collate_fn=drop))).loaders[0].samples == 45


@either
def test_batch_samplers_and_ready_made_batches(recorded, workers):
    def train():
        list(DataLoader(Rows(), batch_sampler=[[0], [1, 2, 3], [4, 5]], num_workers=workers))
        list(DataLoader([np.ones((5, 2)), np.ones((2, 2))], batch_size=None, num_workers=workers))

    assert counts(recorded(train)) == [(3, 6, 1), (2, 7, 1)]


@pytest.mark.parametrize("context", ["fork", "spawn", "forkserver"])
@despite_noise
def test_workers_are_followed_however_they_start(recorded, context):
    loader = DataLoader(Rows(80, 0.01), 4, num_workers=2, multiprocessing_context=context)
    (found,) = recorded(lambda: list(loader)).loaders
    assert (found.samples, found.stages[0].name) == (80, "load")
    assert found.stages[0].blocked_seconds == approx(0.8, rel=0.25)


@pytest.mark.parametrize("in_order", [True, False])
def test_each_batch_joins_its_work_in_a_worker(tmp_path, in_order):
    loader = DataLoader(Rows(42, 0.002), 4, num_workers=2, collate_fn=slow_collate, in_order=in_order)
    with unstall.record(tmp_path):
        tickets = [int(batch[0, 0]) // 4 for batch in loader]
    streams = read_run(tmp_path).streams
    calls = next(stream.calls for stream in streams if stream.process.kind == "consumer")
    work = {row["ticket"]: row for stream in streams for row in stream.work}
    assert calls["ticket"][calls["kind"] == CallKind.BATCH].tolist() == tickets
    for call in calls[calls["kind"] == CallKind.BATCH]:
        row = work[call["ticket"]]
        assert row["start"] < row["fetched"] < row["collated"] < row["sending"] < row["sent"] < call["end"]
        assert row["items"] == call["samples"]
    times = unstall.load(tmp_path).loaders[0].worker_times
    assert times.collate_seconds > 0.02 and times.fetch_seconds > 0.007 and times.receive_seconds > 0


@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}])
def test_epochs_with_early_breaks(recorded, options):
    def train():
        loader = DataLoader(Rows(), 8, **options)
        assert len(loader) == 7
        for stop in (3, None, 2):
            list(itertools.islice(loader, stop))

    assert counts(recorded(train)) == [(12, 90, 3)]


def test_break_stops_the_workers_at_once(recorded):
    def train():
        for _ in DataLoader(Rows(), 2, num_workers=2):
            assert len(multiprocessing.active_children()) == 2
            break
        assert multiprocessing.active_children() == []

    assert counts(recorded(train)) == [(1, 2, 1)]


def test_the_loader_and_its_iterator_stay_torch_s_own(recorded):
    attributes = vars(DataLoader(Rows())).keys()

    def train():
        loader = DataLoader(Rows(), 8)
        iterator = iter(loader)
        assert type(iterator) is torch.utils.data.dataloader._SingleProcessDataLoaderIter and len(iterator) == 7
        assert vars(loader).keys() == attributes
        assert len(list(copy.deepcopy(loader))) == 7

    assert recorded(train).loaders[0].samples == 50


def test_a_loader_built_anew_each_epoch_is_one_loader(recorded):
    def train():
        for epoch in range(3):
            loaders = {split: DataLoader(Rows(size + epoch), 8) for split, size in (("train", 40), ("val", 10))}
            for loader in loaders.values():
                list(loader)

    assert counts(recorded(train)) == [(17, 123, 3), (6, 33, 3)]


@pytest.mark.parametrize("no_grad_outside", [True, False])
def test_roles_follow_gradients_and_not_size_or_order(recorded, no_grad_outside):
    weight = torch.ones(3, requires_grad=True)

    def train():
        with torch.set_grad_enabled(not no_grad_outside):
            for batch in DataLoader(Rows(90), 2, shuffle=True):
                with torch.no_grad():
                    batch * weight
        for batch in DataLoader(Rows(20), 2):
            (batch * weight).sum().backward()

    assert [(loader.role, loader.samples) for loader in recorded(train).loaders] == [("train", 20), ("eval", 90)]


def test_several_loaders_at_once(recorded):
    def train():
        first, second = DataLoader(Rows(40), 4, num_workers=1), DataLoader(Stream(), 5, num_workers=2)
        list(zip(first, second, strict=False))

    assert [(loader.role, loader.samples) for loader in recorded(train).loaders] == [("train", 40), ("train", 50)]


class Doubling(DataLoader):
    def __iter__(self):
        for batch in super().__iter__():
            time.sleep(0.02)
            yield torch.cat([batch, batch])


class Endless(DataLoader):
    """Keeps one iterator across epochs."""

    def __init__(self, dataset, **options):
        super().__init__(dataset, batch_sampler=itertools.cycle([[0, 1], [2, 3]]), **options)
        self.iterator = super().__iter__()

    def __iter__(self):
        for _ in range(10):
            yield next(self.iterator)


@either
@despite_noise
def test_a_subclass_is_timed_as_the_loop_sees_it(recorded, workers):
    (loader,) = recorded(lambda: list(Doubling(Rows(100), 4, num_workers=workers))).loaders
    assert (loader.batches, loader.samples, loader.stages[0].name) == (25, 200, "Doubling.__iter__")
    assert loader.wait_seconds > 0.5


@either
@despite_noise
def test_one_iterator_across_epochs(recorded, workers):
    def train():
        loader = Endless(Rows(seconds=0.01), num_workers=workers)
        for _ in range(3):
            list(loader)

    report = recorded(train)
    assert (counts(report), report.loaders[0].stages[0].name) == ([(30, 60, 3)], "load")


@despite_noise
def test_a_watched_loader_counts_once(recorded):
    report = recorded(lambda: list(unstall.watch(DataLoader(Rows(seconds=0.01), 4, num_workers=2), name="mine")))
    assert [(x.name, x.samples, x.num_workers, x.stages[0].name) for x in report.loaders] == [("mine", 50, 2, "load")]


@despite_noise
def test_freeing_the_last_batch_counts_as_waiting(recorded):
    class Heavy(list):
        def __del__(self):
            time.sleep(0.02)

    def train():
        for _ in DataLoader(Rows(20), 1, collate_fn=Heavy):
            time.sleep(0.005)

    loader = recorded(train).loaders[0]
    assert loader.wait_seconds > loader.freeing_seconds > 19 * 0.02


def test_a_persistent_worker_leaves_a_finished_run_alone(tmp_path, recorded):
    loader = DataLoader(Rows(20, 0.01), 4, num_workers=1, persistent_workers=True)
    with unstall.record(tmp_path / "first"):
        list(loader)
    time.sleep(0.6)
    sizes = [path.stat().st_size for path in sorted((tmp_path / "first").iterdir())]
    later = recorded(lambda: [list(loader) for _ in range(3)])
    assert [path.stat().st_size for path in sorted((tmp_path / "first").iterdir())] == sizes
    assert later.loaders[0].samples == 60 and "workers of Rows were not recorded" in later.notes[0]


def test_workers_that_outlive_a_brief_block_are_in_its_report(recorded):
    loader = DataLoader(torch.rand(64, 8), 8, num_workers=2, persistent_workers=True)
    assert recorded(lambda: list(loader)).loaders[0].worker_times is not None


@despite_noise
def test_one_long_stall_is_blamed_and_the_work_that_the_step_hides_is_not(recorded):
    def retry(index):
        time.sleep(1.5 * (index == 30))

    class Items:
        def __len__(self):
            return 80

        def __getitem__(self, index):
            time.sleep(0.04)
            retry(index)
            return []

    def train():
        for _ in torch.utils.data.DataLoader(Items(), None, num_workers=2):
            time.sleep(0.04)

    report = recorded(train)
    assert report.loaders[0].stages[0].name == "Items.__getitem__"
    assert [(finding.code, finding.function[-5:]) for finding in report.findings] == [("slow-outliers", "retry")]
    assert "Look first at retry" in unstall.render(report)


def test_a_sampler_of_batches_gives_the_size_of_lazy_ones(recorded):
    class Lazy(torch.utils.data.Dataset):
        def __getitem__(self, indices):
            return (index for index in indices)

    sampler = torch.utils.data.BatchSampler(range(60), 6, drop_last=True)
    loader = torch.utils.data.DataLoader(Lazy(), batch_size=None, sampler=sampler)
    assert recorded(lambda: list(loader)).loaders[0].samples == 60


def test_of_an_unknown_version_only_the_public_methods_are_hooked(run_source):
    outcome = run_source("""
        import json, time, torch
        from torch.utils.data import DataLoader, _utils

        torch.__version__ = "9.1.0"

        def collate(items):
            time.sleep(0.02)
            code = _utils.fetch._MapDatasetFetcher.fetch.__code__
            return torch.tensor(items), len(code.co_freevars)

        print(json.dumps([hooks for _, hooks in DataLoader(range(80), 4, collate_fn=collate, num_workers=1)]))
    """)
    assert outcome.printed == [0] * 20
    assert (outcome.report.verdict, outcome.loader.samples, outcome.loader.worker_times) == ("input-bound", 80, None)


def test_a_subclass_whose_iter_has_a_further_parameter(recorded):
    class Scaled(DataLoader):
        def __iter__(self, scale=2):
            return (scale * batch for batch in super().__iter__())

    batches = []
    loader = recorded(lambda: batches.extend(Scaled(range(40), 4))).loaders[0]
    assert (loader.batches, int(sum(batches).sum())) == (10, 1560)
    assert loader.graph[-1].name == "Scaled" and loader.epoch_count == 1
