"""What snapshots read from planted batches and datasets, and when they are taken."""

import functools
import random
from collections import UserDict
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from pytest import approx
from torch.utils.data import DataLoader, IterableDataset, WeightedRandomSampler, get_worker_info

import unstall
from unstall.capture.snapshots import snapshotter
from unstall.capture.snapshots.contents import count_tokens, fingerprint_samples, select_sample_columns, survey_batch
from unstall.capture.snapshots.random_state import RandomStateProbe

pytestmark = pytest.mark.filterwarnings(
    "ignore:This process .* is multi-threaded", "ignore:This DataLoader will create"
)
LENGTHS = torch.tensor([4, 40, 10, 6, 20, 8, 30, 2])
MASK = torch.arange(40) < LENGTHS[:, None]
IDS = torch.randint(5, 999, (8, 40), generator=torch.Generator().manual_seed(0))


def sample_columns(batch, samples=8):
    return select_sample_columns(survey_batch(batch).columns, samples)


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
    assert count_tokens(sample_columns(batch)) == (320, 120)


@pytest.mark.parametrize(
    ("batch", "counts"),
    [
        (IDS, (320, 320)),
        (torch.ones(8, 40).long(), (320, 320)),
        (torch.eye(40)[LENGTHS - 1], None),
        (IDS * (IDS > 800), (320, 320)),
        (torch.randn(8, 40, generator=torch.Generator().manual_seed(0)).relu(), None),
        (IDS % 2, (320, 320)),
        ((IDS * MASK)[:, :7], None),
    ],
    ids=["packed", "full mask", "one-hot", "sparse", "activations", "bits", "too narrow"],
)
def test_what_is_no_padding(batch, counts):
    assert count_tokens(sample_columns(batch)) == counts


def test_padded_labels_beside_images_are_no_padding():
    assert count_tokens(sample_columns((torch.rand(8, 3, 40, 40), IDS * MASK))) is None


@pytest.mark.filterwarnings("ignore:.*quantize", "error::UserWarning:unstall")
def test_tensors_without_plain_memory_are_not_read_and_a_subclass_s_code_is_not_run():
    class Counting(torch.Tensor):
        @classmethod
        def __torch_function__(cls, *_):
            raise AssertionError

    class Wrapper(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, *_):
            raise AssertionError

    freed = torch.ones(8, 4)
    freed.untyped_storage().resize_(0)
    wrapped, quantised = (
        torch.Tensor._make_wrapper_subclass(Wrapper, (8, 4), strides=(4, 1), storage_offset=4),
        torch.quantize_per_tensor(IDS / 1, 1, 0, torch.quint8),
    )
    for tensor in (wrapped, torch._efficientzerotensor((12, 4))[4:], freed, quantised, IDS * 1j):
        contents = survey_batch(("name", tensor))
        assert (contents.tensors, contents.columns, contents.opaque) == (1, [], True)
    assert (sample_columns(IDS.as_subclass(Counting))[0] == IDS.numpy()).all()


def test_a_snapshot_leaves_the_batch_as_it_was():
    class Lazy:
        def __getattribute__(self, name):
            raise AssertionError(name)

    tensor = torch.zeros(8, 4)
    odd = [Lazy(), torch.eye(8).to_sparse(), torch.empty(8, 2, device="meta"), torch.zeros(8, 0), np.array([None] * 8)]
    contents = survey_batch({"x": tensor, "odd": odd, "names": list("abcdefgh")})
    assert (contents.tensors, len(contents.columns), contents.wide_bytes) == (4, 2, 128 + 64 + 64)
    assert len(set(fingerprint_samples(contents.columns)[0])) == 8
    tensor.resize_(800, 4)


def test_a_sample_has_one_fingerprint_wherever_it_stands():
    images = torch.rand(8, 3, 50, 60)
    contents, keys = fingerprint_samples(sample_columns((images, LENGTHS, IDS * MASK)))
    turned = images.flip(0).contiguous(memory_format=torch.channels_last)
    wider = torch.nn.functional.pad(IDS * MASK, (0, 9)).flip(0)
    assert fingerprint_samples(sample_columns((turned, LENGTHS.flip(0), wider))) == (contents[::-1], keys[::-1])
    assert fingerprint_samples(sample_columns((images + 1, LENGTHS)))[1] == keys and len({*contents, *keys}) == 16


@pytest.mark.parametrize(
    ("batch", "size", "wide", "opaque"),
    [
        ({"ids": np.zeros((2, 3), np.int16), "x": torch.zeros(2, 5)}, 52, 40, False),
        ((["ab", "cd", "ef"], [1.0, 2.0], "xyz", 7, None, np.float32(1)), 6 + 16 + 3 + 8, 0, False),
        ([SimpleNamespace(x=np.zeros(2, np.int32))], 8, 8, True),
        (np.array([None, None]), 16, 16, True),
        ([[[[[[[np.zeros(2)]]]]]]], 0, 0, True),
    ],
    ids=["arrays", "plain values", "an object", "an array of objects", "too deep"],
)
def test_the_bytes_of_a_batch_and_whether_all_of_it_was_seen(batch, size, wide, opaque):
    contents = survey_batch(batch)
    assert (contents.bytes, contents.wide_bytes, contents.opaque) == (size, wide, opaque)


def test_a_counter_is_no_key_but_other_numbers_and_names_are():
    assert fingerprint_samples([[4, 6, 8]]).keys == []
    assert [len(set(fingerprint_samples([column]).keys)) for column in ([4, 6, 9], ["a", "b", "a"])] == [3, 2]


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
    def lineages(seed, draws, later=1):
        generator = make(seed)
        [draw(generator) for _ in range(draws)]
        probe = RandomStateProbe(Holder(part=hide(generator)), None)
        [draw(generator) for _ in range(later)]
        return [generator["lineage"] for generator in probe.list_used_generators()]

    assert lineages(1, 3) == lineages(1, 5) != lineages(2, 3)
    assert len(lineages(1, 3)) == 1 and lineages(1, 3, later=0) == []


SHARED_GENERATOR = random.Random(0)


def test_a_generator_is_named_by_the_way_to_it():
    dataset = Holder(steps=[Holder(rng=random.Random(0))])
    probe = RandomStateProbe(dataset, None)
    for generator in (dataset.steps[0].rng, SHARED_GENERATOR, random, np.random):
        generator.random()
    names = [generator["name"] for generator in probe.list_used_generators()]
    assert names == ["random", "numpy.random", "SHARED_GENERATOR", "Holder.steps[0].rng"]


class Stream(IterableDataset):
    def __init__(self, list_indices):
        self.rows, self.list_indices = torch.rand(512, 8), list_indices

    def __iter__(self):
        return ((self.rows[index], int(index) % 2) for index in self.list_indices(get_worker_info().id))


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


def test_a_snapshot_that_fails_costs_only_itself(recorded, monkeypatch):
    monkeypatch.setattr(snapshotter, "survey_batch", {}.__getitem__)
    report = recorded(lambda: list(unstall.watch([torch.ones(4, 2)] * 20)))
    assert (report.complete, report.loaders[0].samples) == (True, 80)
    assert any("raised KeyError" in note for note in report.notes) and "padding-waste" in report.unchecked


def test_copied_pages_are_counted_again_only_after_enough_page_faults(monkeypatch):
    megabytes = {"faulted": 0, "dirty": 0}

    def read(path):
        if path.endswith(b"status"):
            return b"RssAnon: 102400 kB\nRssShmem: 0 kB"
        return b"Private_Dirty: %d kB\nPss_Shmem: 1024 kB\nAnonymous: 112640 kB" % (megabytes["dirty"] << 10)

    usage = SimpleNamespace(
        RUSAGE_SELF=0, getpagesize=lambda: 1 << 20, getrusage=lambda _: SimpleNamespace(ru_minflt=megabytes["faulted"])
    )
    monkeypatch.setattr(snapshotter, "read_proc_file", read)
    monkeypatch.setattr(snapshotter, "resource", usage)
    pages, copied = snapshotter._CopiedPages(), []
    # The worker has allocated 10 MB of its own, and shares 1 MB.
    for faulted, dirty in [(47, 40), (48, 41), (59, 50), (60, 21), (359, 200), (360, 211)]:
        megabytes.update(faulted=faulted, dirty=dirty)
        copied.append(pages.read_bytes() >> 20)
    assert copied == [0, 30, 30, 10, 10, 200]
