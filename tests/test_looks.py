"""The probes behind the findings, on planted batches and datasets."""

import functools
import gc
import random
import signal
import time
from collections import UserDict

import numpy as np
import pytest
import torch
from noise import despite_noise
from pytest import approx
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.data import DataLoader, IterableDataset, WeightedRandomSampler, get_worker_info

import unstall
from unstall.capture.launcher.resources import machine
from unstall.capture.launcher.resources.machine import MachineMeter, memory_limit_bytes
from unstall.capture.sampler.clocks import GarbageCollectionClock
from unstall.capture.snapshots import arrays, padding, prints
from unstall.capture.snapshots.generators import Generators

pytestmark = pytest.mark.filterwarnings(
    "ignore:This process .* is multi-threaded", "ignore:This DataLoader will create"
)
LENGTHS = torch.tensor([4, 40, 10, 6, 20, 8, 30, 2])
MASK = torch.arange(40) < LENGTHS[:, None]
IDS = torch.randint(5, 999, (8, 40), generator=torch.Generator().manual_seed(0))


def columns(batch, samples=8):
    return arrays.by_sample(arrays.parts_of(batch).columns, samples)


@pytest.mark.parametrize(
    "batch",
    [
        IDS * MASK,
        IDS.where(MASK, 50_256).flip(1),
        (IDS * MASK).T,
        UserDict(ids=IDS, mask=MASK),
        (torch.rand(8, 40, 64), IDS.where(MASK, -100).numpy()),
        torch.randn(8, 40, 12).bfloat16() * MASK[..., None] + 0,
        torch.randn(8, 12, 40) * MASK[:, None],
    ],
    ids=["right", "left", "time-major", "mask", "labels", "frames", "frames last"],
)
def test_padding_is_measured_however_it_is_laid_out(batch):
    assert padding.measure(columns(batch)) == (320, 120)


@pytest.mark.parametrize(
    "batch",
    [IDS, torch.ones(8, 40).long(), torch.eye(40)[LENGTHS - 1], IDS * (IDS > 800), torch.randn(8, 40).relu(), IDS % 2],
    ids=["packed", "full mask", "one-hot", "sparse", "activations", "bits"],
)
def test_what_is_no_padding(batch):
    assert padding.measure(columns(batch)) in (None, (320, 320))


def test_padded_labels_beside_images_are_no_padding():
    assert padding.measure(columns((torch.rand(8, 3, 40, 40), IDS * MASK))) is None


@pytest.mark.filterwarnings("ignore:.*quantize", "error::UserWarning:unstall")
def test_tensors_without_plain_memory_are_not_read_and_a_subclass_s_code_is_not_run():
    class Counting(torch.Tensor):
        @classmethod
        def __torch_function__(cls, *_):
            raise AssertionError

    freed = torch.ones(8, 4)
    freed.untyped_storage().resize_(0)
    wrapped, quantised = (
        TwoTensor(torch.ones(9, 4), torch.ones(9, 4))[1:],
        torch.quantize_per_tensor(IDS / 1, 1, 0, torch.quint8),
    )
    for tensor in (wrapped, torch._efficientzerotensor((12, 4))[4:], freed, quantised, IDS * 1j):
        parts = arrays.parts_of(("name", tensor))
        assert (parts.tensors, parts.columns, parts.opaque) == (1, [], True)
    assert (columns(IDS.as_subclass(Counting))[0] == IDS.numpy()).all()


def test_a_look_leaves_the_batch_as_it_was():
    class Lazy:
        def __getattribute__(self, name):
            raise AssertionError(name)

    tensor = torch.zeros(8, 4)
    odd = [Lazy(), torch.eye(8).to_sparse(), torch.empty(8, 2, device="meta"), torch.zeros(8, 0), np.array([None] * 8)]
    parts = arrays.parts_of({"x": tensor, "odd": odd, "names": list("abcdefgh")})
    assert (parts.tensors, len(parts.columns), parts.wide_bytes) == (4, 2, 128 + 64 + 64)
    assert len(set(prints.of_samples(parts.columns)[0])) == 8
    tensor.resize_(800, 4)


def test_a_sample_has_one_print_wherever_it_stands():
    images = torch.rand(8, 3, 50, 60)
    contents, keys = prints.of_samples(columns((images, LENGTHS, IDS * MASK)))
    turned = images.flip(0).contiguous(memory_format=torch.channels_last)
    wider = torch.nn.functional.pad(IDS * MASK, (0, 9)).flip(0)
    assert prints.of_samples(columns((turned, LENGTHS.flip(0), wider))) == (contents[::-1], keys[::-1])
    assert prints.of_samples(columns((images + 1, LENGTHS)))[1] == keys and len({*contents, *keys}) == 16


class Holder:
    def __init__(self, **attributes):
        vars(self).update(attributes)


KINDS = {
    "numpy": (np.random.default_rng, lambda generator: generator.random()),
    "legacy": (np.random.RandomState, lambda generator: generator.rand()),
    "python": (random.Random, lambda generator: generator.random()),
    "torch": (lambda seed: torch.Generator().manual_seed(seed), lambda generator: torch.rand(1, generator=generator)),
}


@pytest.mark.parametrize(("make", "draw"), KINDS.values(), ids=KINDS)
@pytest.mark.parametrize(
    "hide",
    [lambda g: g, lambda g: {"t": [Holder(g=g)]}, lambda g: lambda: g, functools.partial(functools.partial, print)],
)
def test_generators_are_found_and_told_apart(make, draw, hide):
    def seen(seed, draws, later=1):
        generator = make(seed)
        [draw(generator) for _ in range(draws)]
        found = Generators(Holder(part=hide(generator)), None)
        [draw(generator) for _ in range(later)]
        return [generator["lineage"] for generator in found.compare()]

    assert seen(1, 3) == seen(1, 5) != seen(2, 3)
    assert len(seen(1, 3)) == 1 and seen(1, 3, later=0) == []


class Stream(IterableDataset):
    def __init__(self, indices_of):
        self.rows, self.indices_of = torch.rand(512, 8), indices_of

    def __iter__(self):
        return ((self.rows[index], int(index) % 2) for index in self.indices_of(get_worker_info().id))


@pytest.mark.parametrize(
    ("loader", "fraction"),
    [
        (lambda: DataLoader(Stream(lambda _: range(512)), 128, num_workers=2), 0.5),
        (lambda: DataLoader(Stream(lambda _: torch.randperm(384)), 128, num_workers=4), 0.75),
        (lambda: DataLoader(Stream(lambda id_: range(id_ // 2, 512, 2)), 128, num_workers=4), 0.5),
        (lambda: DataLoader(Stream(lambda id_: range(id_, 512, 2)), 128, num_workers=2, persistent_workers=True), 0),
        (lambda: DataLoader(Stream(lambda _: torch.randint(512, (512,))), 128, num_workers=2), 0),
        (lambda: DataLoader(Stream(lambda _: [0] * 512), 128, num_workers=2), 0),
        (lambda: DataLoader(list(torch.rand(128, 8)) * 4, 128, num_workers=2), 0),
        (lambda: DataLoader(torch.rand(99, 8), 128, sampler=WeightedRandomSampler(range(99), 512), num_workers=2), 0),
    ],
    ids=["unsharded", "shuffled", "in pairs", "sharded", "replacement", "constant", "listed again", "weighted"],
)
def test_duplicates(recorded, loader, fraction):
    torch.manual_seed(0)
    loader = loader()
    report = recorded(lambda: [list(loader) for _ in range(2)])
    assert report.loaders[0].duplicate_fraction == approx(fraction, abs=0.03)
    assert ("duplicate-samples" in [finding.code for finding in report.findings]) is bool(fraction)


@pytest.mark.parametrize(
    ("sample", "fraction"), [(lambda n: n, 0.5), (lambda n: (Holder(), n), None)], ids=["alone", "beside"]
)
def test_a_counter_is_the_sample_only_if_nothing_else_is(recorded, sample, fraction):
    class Counted(IterableDataset):
        def __iter__(self):
            return map(sample, range(200))

    def collate(items):
        return items if type(items[0]) is int else tuple(map(list, zip(*items, strict=True)))

    loader = DataLoader(Counted(), 50, num_workers=2, collate_fn=collate)
    assert recorded(lambda: list(loader)).loaders[0].duplicate_fraction == fraction


def test_tokens_per_second(recorded):
    loader = recorded(lambda: list(unstall.watch([{"ids": IDS * MASK}] * 20))).loaders[0]
    assert (loader.padding_fraction, loader.tokens_per_second) == approx((0.625, 15 * loader.samples_per_second))


def test_a_look_that_fails_costs_only_itself(recorded, monkeypatch):
    monkeypatch.setattr(arrays, "parts_of", {}.__getitem__)
    report = recorded(lambda: list(unstall.watch([torch.ones(4, 2)] * 20)))
    assert (report.complete, report.loaders[0].samples) == (True, 80)
    assert any("raised KeyError" in note for note in report.notes) and "padding-waste" in report.unchecked


def test_a_collection_that_falls_in_our_own_work_on_a_batch_is_part_of_its_wait(recorded):
    class Slow:
        def __del__(self):
            time.sleep(0.03)

    def count(batch):
        garbage = Slow()
        garbage.cycle = garbage
        del garbage
        gc.collect(0)
        return 1

    def loop():
        for _ in unstall.watch([[0]], count_fn=count):
            pass

    assert recorded(loop).loaders[0].wait_seconds >= 0.03


@despite_noise
def test_a_collection_is_part_of_the_wait_at_whichever_allocation_it_starts(recorded):
    thresholds, pause = gc.get_threshold(), 0.02
    collected = []

    class Slow:
        def __del__(self):
            time.sleep(pause)
            collected.append(True)

    def batches(allocations):
        gc.collect(0)
        collected.clear()
        garbage = Slow()
        garbage.cycle = garbage
        del garbage
        gc.set_threshold(gc.get_count()[0] + allocations, 10**6)
        yield np.zeros(2)

    def loop(allocations):
        nonlocal was_held_up
        try:
            for _ in unstall.watch(batches(allocations)):
                was_held_up = bool(collected)
                gc.set_threshold(*thresholds)
        finally:
            gc.set_threshold(*thresholds)

    waits, was_held_up = {}, False
    for allocations in range(1, 50, 2):
        loader = recorded(functools.partial(loop, allocations)).loaders[0]
        if was_held_up:
            waits[allocations] = loader.wait_seconds - (loader.freeing_seconds or 0)
    assert waits and [allocations for allocations, wait in waits.items() if wait < pause] == []


@pytest.mark.timeout(60, method="thread")
def test_a_signal_during_a_collection_still_reaches_the_program():
    def interrupt(*_):
        raise KeyboardInterrupt

    heap = [[] for _ in range(500_000)]
    collections, handler = GarbageCollectionClock(), signal.signal(signal.SIGALRM, interrupt)
    others, gc.callbacks[:] = gc.callbacks[:], gc.callbacks[-1:]
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.002)
            gc.collect()
            len(heap)
    finally:
        gc.callbacks[:] = others
        collections.close()
        signal.signal(signal.SIGALRM, handler)


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/pod/job", {"pod/cpu.max": "150000 100000", "pod/job/cpu.max": "max 100000", "memory.max": "4096"}),
        (
            "4:memory:/pod\n2:cpu,cpuacct:/pod/job",
            {
                "cpu/pod/cpu.cfs_quota_us": "75000",
                "cpu/pod/cpu.cfs_period_us": "50000",
                "memory/memory.limit_in_bytes": "4096",
            },
        ),
    ],
    ids=["version 2", "version 1"],
)
def test_the_tightest_control_group_counts(tmp_path, monkeypatch, membership, files):
    for name, text in {**files, "membership": membership}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(machine, "_ROOT", tmp_path)
    monkeypatch.setattr(machine, "_MEMBERSHIP", tmp_path / "membership")
    cores, group = machine.cpu_quota()
    (group / "cpu.stat").write_text("usage_usec 9\nnr_periods 40\nnr_throttled 30\nthrottled_usec 7\n")
    assert (cores, group.name, memory_limit_bytes(), MachineMeter().read()[1:3]) == (1.5, "pod", 4096, (40, 30))
