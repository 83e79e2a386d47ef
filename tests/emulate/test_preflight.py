"""What a workload needs, the warnings before its run, and the search of `--find-max`."""

import math
import sys
from dataclasses import replace

import pytest
from emulating import run_on_threads

from unstall.capture.launcher.resources import machine
from unstall.common.errors import UnstallError, UsageError
from unstall.emulate import find_max, preflight
from unstall.emulate.config.workload import (
    Checkpoint,
    Column,
    Dataset,
    Parquet,
    Profiling,
    Reader,
    Storage,
    Time,
    Train,
    Workflow,
    Workload,
)
from unstall.emulate.data import layout, reading
from unstall.emulate.pages import capacity_document
from unstall.emulate.ranks import Ranks
from unstall.runfile.emulation import Attempt, Capacity

BUILTIN = Reader(data_loader="builtin")
ONLY_CHECKPOINTS = Workflow(train=False, checkpoint=True)


@pytest.fixture
def small_host(monkeypatch):
    """Pretend that the host has 4 cores and 1 MB of memory."""
    monkeypatch.setattr(machine, "allowed_cores", lambda: [0, 1, 2, 3])
    monkeypatch.setattr(machine, "cpu_quota", lambda: None)
    monkeypatch.setattr(machine, "memory_limit_bytes", lambda: 10**6)


@pytest.mark.parametrize(
    ("sections", "warns"),
    [
        ({}, True),
        ({"dataset": Dataset(num_files_train=16)}, False),
        ({"storage": Storage(storage_root="s3://bucket")}, False),
        ({"reader": Reader(odirect=True)}, False),
        ({"reader": Reader(data_loader="synthetic")}, False),
    ],
)
def test_only_local_files_that_fit_in_memory_may_come_from_the_page_cache(small_host, sections, warns):
    assert ["page cache" in text for text in preflight.host_warnings(Workload(**sections), Ranks())] == [True] * warns


@pytest.mark.parametrize(("hosts", "expected"), [("ab", []), ("abb", ["Rank 1 has 2 cores for 3 readers"])])
def test_ranks_on_one_host_share_its_cores(small_host, hosts, expected):
    workload = Workload(reader=Reader(read_threads=3, odirect=True))
    for future in run_on_threads(len(hosts), lambda ranks: preflight.host_warnings(workload, ranks), hosts):
        assert [text.partition(",")[0] for text in future.result()] == expected


def test_a_cpu_quota_lowers_the_cores(small_host, monkeypatch):
    monkeypatch.setattr(machine, "cpu_quota", lambda: machine.CpuQuota(0.5, None))
    [warning] = preflight.host_warnings(Workload(reader=Reader(odirect=True)), Ranks())
    assert "0.5 cores for 1 reader" in warning and "Run fewer ranks on a host" in warning


@pytest.mark.parametrize(("stdev", "warns"), [(0, False), (50_000, False), (500_000, True), (68_341_808, True)])
def test_the_size_of_a_dataset_allows_for_a_wide_spread(stdev, warns):
    dataset = Dataset(format="npy", num_files_train=20_000, record_length_bytes=1e5, record_length_bytes_stdev=stdev)
    drawn = sum(map(math.prod, map(layout.draw_shapes(dataset), range(20_000))))
    assert layout.split_bytes(dataset, "train") == pytest.approx(drawn, rel=0.1)
    assert any("stdev" in text for text in preflight.workload_warnings(Workload(dataset=dataset), 1)) == warns


@pytest.mark.parametrize(
    ("keys", "expected", "warns"),
    [
        ({"format": "jpeg", "num_samples_per_file": 4}, 560_000, False),
        ({"format": "npz", "num_samples_per_file": 2}, 2_000_000, True),
        ({"format": "tfrecord", "num_samples_per_file": 4}, 1_000_000, False),
        (
            {"format": "parquet", "parquet": Parquet(columns=(Column(name="a", size=5), Column(name="b", read=False)))},
            20,
            False,
        ),
    ],
)
def test_the_rate_to_plan_for_is_that_of_the_stored_bytes(keys, expected, warns):
    workload = Workload(dataset=Dataset(record_length_bytes=1e6, **keys), reader=BUILTIN)
    assert reading.read_bytes_per_sample(workload) == pytest.approx(expected, rel=0.01)
    assert any("reads 2 times its size" in text for text in preflight.workload_warnings(workload, 1)) == warns


@pytest.mark.parametrize(
    ("train", "keys", "warns"),
    [
        (True, {}, False),
        (True, {"checkpoint_after_epoch": 2}, True),
        (False, {}, True),
        (False, {"num_checkpoints_read": 1}, False),
    ],
)
def test_checkpointing_without_a_checkpoint_is_pointed_out(train, keys, warns):
    workload = Workload(workflow=Workflow(train=train, checkpoint=True), checkpoint=Checkpoint(**keys))
    assert any("no checkpoint" in text for text in preflight.workload_warnings(workload, 1)) == warns


@pytest.mark.parametrize(
    ("sections", "modules"),
    [
        ({"dataset": Dataset(format="jpeg"), "reader": Reader(data_loader="pytorch")}, ["torch", "PIL"]),
        ({"dataset": Dataset(format="jpeg", data_folder="s3://bucket/data")}, ["s3fs"]),
        ({"dataset": Dataset(format="hdf5"), "storage": Storage(storage_type="s3")}, ["h5py", "s3fs"]),
        ({"dataset": Dataset(format="hdf5"), "reader": Reader(data_loader="synthetic")}, []),
        ({"dataset": Dataset(format="tfrecord")}, []),
        ({"dataset": Dataset(format="tfrecord"), "workflow": Workflow(generate_data=True)}, ["google_crc32c"]),
        ({"workflow": ONLY_CHECKPOINTS}, []),
        ({"workflow": ONLY_CHECKPOINTS, "framework": "tensorflow"}, ["tensorflow"]),
        ({"workflow": ONLY_CHECKPOINTS, "checkpoint": Checkpoint(checkpoint_folder="s3://bucket/saved")}, ["s3fs"]),
    ],
)
def test_only_libraries_that_will_be_used_are_required(sections, modules):
    workload = Workload(**{"framework": "pytorch", "reader": BUILTIN, **sections})
    assert [requirement.module for requirement in preflight.list_requirements(workload)] == modules


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"dataset": Dataset(format="hdf5")}, r"needs h5py, which is not installed.*'unstall\[formats\]'"),
        ({"storage": Storage(storage_type="aistore")}, "Use its S3 endpoint"),
        ({"workflow": Workflow(profiling=True), "profiling": Profiling(profiler="darshan")}, "darshan cannot run"),
        ({"workflow": Workflow(evaluation=True)}, "num_files_eval=0 is too few for 1 rank.*at least 1 file"),
    ],
)
def test_what_cannot_run_is_named_with_a_remedy(monkeypatch, sections, message):
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(UnstallError, match=message):
        preflight.check_workload(Workload(reader=BUILTIN, **sections), Ranks())


@pytest.mark.parametrize("maximum", [1, 5, 64])
def test_the_search_finds_the_last_count_that_passes(maximum):
    def search(limit):
        tried = []
        return find_max.find_largest_passing(lambda count: tried.append(count) or count <= limit, maximum), tried

    for limit in range(70):
        largest, tried = search(limit)
        assert largest == min(limit, maximum)
        assert len(tried) <= 12 and max(tried) <= min(max(2 * limit, 1), maximum)


def searchable_workload(files=800, **reader):
    return Workload(
        dataset=Dataset(num_files_train=files),
        reader=Reader(data_loader="synthetic", **reader),
        train=Train(computation_time=Time(mean=0.01)),
    )


@pytest.fixture
def attempted(monkeypatch):
    """Replace the measurement by a storage that feeds 5 ranks, and collect the workload of each attempt."""
    workloads = []

    def run_forked(measure, count):
        workloads.append(workload := measure.args[0])
        utilisation = min(1, 5 / count) if workload.reader.preprocess_time.is_zero else 0.1
        rates = {"samples_per_second": 10, "read_bytes_per_second": 7}
        return [Attempt(accelerators=1, utilisation=utilisation, cpu_fraction=n / 10, **rates) for n in range(count)]

    monkeypatch.setattr(find_max, "run_forked", run_forked)
    return workloads


@pytest.mark.parametrize(
    ("workload", "max_ranks", "accelerators", "limit"),
    [
        (searchable_workload(), 16, 5, "utilisation"),
        (searchable_workload(), 3, 3, "ranks"),
        (searchable_workload(files=39), 16, 4, "dataset"),
        (searchable_workload(preprocess_time=Time(mean=0.015)), 16, 0, "preprocessing"),
        (searchable_workload(preprocess_time=Time(mean=0.015), read_threads=2), 16, 0, "utilisation"),
        (searchable_workload(preprocess_time=Time(mean=0.005), read_threads=0), 16, 0, "preprocessing"),
    ],
)
def test_the_search_says_what_limited_it(attempted, workload, max_ranks, accelerators, limit):
    capacity = find_max.find_capacity(workload, Ranks(), max_ranks, print)
    assert (capacity.accelerators, capacity.limit) == (accelerators, limit)


def test_an_attempt_is_short_skips_the_prefetched_steps_and_combines_its_ranks(attempted):
    capacity = find_max.find_capacity(searchable_workload(prefetch_size=3), Ranks(), 4, print)
    assert [workload.train.total_training_steps for workload in attempted] == [400, 400, 200]
    assert {workload.output.metric.exclude_start_steps for workload in attempted} == {3}
    assert capacity.attempts[-1] == Attempt(
        accelerators=4, utilisation=1, samples_per_second=40, read_bytes_per_second=28, cpu_fraction=0.3
    )


def test_a_search_needs_steps_that_take_time_and_enough_of_them():
    with pytest.raises(UsageError, match="needs steps that take time"):
        find_max.find_capacity(replace(searchable_workload(), train=Train()), Ranks(), 1, print)
    with pytest.raises(UsageError, match=r"needs 12 steps for each accelerator\. Give each at least 24 files"):
        find_max.find_capacity(searchable_workload(23, batch_size=2, read_threads=4), Ranks(), 1, print)


@pytest.mark.parametrize(
    ("accelerators", "limit", "cpu_fraction", "answer", "advice"),
    [
        (1, "utilisation", 0.5, "This storage feeds 1 accelerator", ""),
        (1, "utilisation", 0.9, "This storage feeds 1 accelerator", "Use more hosts."),
        (2, "ranks", 0.9, "This storage feeds at least 2 accelerators", "start more ranks."),
        (0, "preprocessing", 0.9, "The workload's preprocessing cannot feed one accelerator", "reader.read_threads."),
    ],
)
def test_the_answer_of_the_search_is_worded_by_its_limit(accelerators, limit, cpu_fraction, answer, advice):
    first = Attempt(accelerators=1, utilisation=0.95, samples_per_second=40, read_bytes_per_second=2e6, cpu_fraction=0)
    attempts = (replace(first, accelerators=2, cpu_fraction=cpu_fraction), first)
    capacity = Capacity(
        workload="small", accelerators=accelerators, required_utilisation=0.9, limit=limit, attempts=attempts
    )
    verdict, table, *paragraphs = capacity_document(capacity).blocks
    assert verdict.text == f"{answer} at 90% utilisation."
    assert table.rows[0] == ["1", "95.0%", "40", "2 MB/s", "0%"]
    assert [text[-len(advice) :] for text in paragraphs] == ([advice] if advice else [])
