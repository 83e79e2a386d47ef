"""The figures of a job that was restarted with other ranks or on other hosts."""

import os
import shutil

import pytest
from pytest import approx
from synthetic import MS, Synthetic

import unstall
from unstall.live.follower import Follower
from unstall.runfile import layout
from unstall.runfile.writer import StreamWriter


def write_task(folder, rank, began, seconds, *, size=2, host="a", has_loader=True, has_system=True, **task):
    """Write the streams of a task that takes 10 batches a second, of 4 samples each."""

    def place(writer, delay):
        writer._events[0]["process"].update(host=host, pid=7 + rank, started=delay, unix_offset=began * 1000 * MS)
        return writer

    run = Synthetic(folder)
    place(run.writer, 1)
    if has_loader:
        run.epoch(run.source(rank=rank, world_size=size), [10] * (10 * seconds), 90)
    run.close()
    if has_system:
        system = place(StreamWriter(str(folder), "system"), 0)
        system.event("task", **{"job": "1", "restart": "0", "counts_restarts": True, "command": "train", **task})
        for now in (0, seconds * 1000 * MS):
            system.add(layout.USAGE, now, 1, 1, now, 0, 0, 1)
        system.event("end", time=now, status=0)
        system.flush()


def compared_value(folder, metric="batches_per_second"):
    (entry,) = unstall.compare(folder, metric=metric).rankings[0].entries
    return entry.value


def batches_by_rank(folder):
    return [loader.batches for loader in unstall.load(folder).loaders]


@pytest.mark.parametrize("hosts", ["ab", "ba", "bc", "cd"])
def test_host_folders_are_one_run_after_a_requeue(tmp_path, hosts):
    for restart, names in enumerate(["ab", hosts]):
        for rank, host in enumerate(names):
            write_task(tmp_path / host, rank, 5000 * restart, 10, host=host, restart=str(restart))
    report = unstall.load(tmp_path)
    assert (batches_by_rank(tmp_path), report.seconds, report.missing_ranks) == ([200, 200], 20, ())
    assert compared_value(tmp_path) == approx(20)
    assert [loader.totals.batches for loader in Follower(tmp_path, 1).read().loaders] == [200, 200]


def test_a_rerun_on_another_host_that_no_scheduler_counts(tmp_path):
    for began, host in ((0, "a"), (5000, "b")):
        write_task(tmp_path / host, 0, began, 10, size=1, host=host, counts_restarts=False)
    assert batches_by_rank(tmp_path) == [200]


def test_a_host_that_was_stopped_before_its_first_batch(tmp_path):
    write_task(tmp_path / "a", 0, 0, 1, has_loader=False)
    write_task(tmp_path / "b", 0, 5000, 10, size=1, host="b", restart="1")
    assert batches_by_rank(tmp_path) == [100]


@pytest.mark.parametrize(
    "second",
    [
        {},
        {"host": "b"},
        {"job": "2", "restart": "1"},
        {"counts_restarts": False},
        {"counts_restarts": False, "host": "b", "command": "train --lr 2"},
        {"has_loader": False, "command": "train --lr 2"},
    ],
)
def test_the_runs_of_a_sweep_stay_apart(tmp_path, second):
    write_task(tmp_path / "first", 0, 0, 10, size=1)
    write_task(tmp_path / "second", 0, 5000, 10, size=1, **second)
    with pytest.raises(unstall.UnstallError, match="is not a run"):
        unstall.load(tmp_path)


@pytest.mark.parametrize("cut", [None, "a", "a copy"])
def test_a_copy_of_a_host_folder_counts_once(tmp_path, cut):
    for rank, host in enumerate("ab"):
        write_task(tmp_path / host, rank, 0, 10, host=host)
    whole = unstall.load(tmp_path)
    shutil.copytree(tmp_path / "a", tmp_path / "a copy")
    for stream in (tmp_path / cut).glob("*.events") if cut else ():
        os.truncate(stream, stream.stat().st_size - 9)
    assert unstall.load(tmp_path) == whole and compared_value(tmp_path) == approx(20)


@pytest.mark.parametrize("by_launcher", [False, True])
@pytest.mark.parametrize(("before", "after"), [(4, 2), (2, 4), (4, 4)])
def test_a_rank_counts_for_the_time_that_it_was_there(tmp_path, before, after, by_launcher):
    for rank in range(before):
        write_task(tmp_path, rank, 0, 1, size=before)
    for rank in range(after):
        write_task(tmp_path, rank, 5000, 19, size=after, restart="1", has_system=not by_launcher)
    assert compared_value(tmp_path) == approx((before * 10 + after * 190) / 20)
    assert compared_value(tmp_path, "steady_samples_per_second") == approx(4 * (before * 8 + after * 188) / 19.6)
    assert unstall.load(tmp_path).missing_ranks == ()


@pytest.mark.parametrize(("before", "after"), [((0, 1, 2, 3), (0, 1)), ((0, 1), (0, 1, 2, 3))])
def test_ranks_that_are_missing_from_one_start_are_named(tmp_path, before, after):
    for restart, ranks in enumerate([before, after]):
        for rank in ranks:
            write_task(tmp_path, rank, 5000 * restart, 10, size=4, restart=str(restart))
    report = unstall.load(tmp_path)
    assert report.missing_ranks == (2, 3) and "ranks 2-3 missing from some of the job's starts" in report.reason
    assert "ranks 2-3 missing" in unstall.compare(tmp_path).notes[0]


def test_ranks_of_different_starts_do_not_make_a_whole(tmp_path):
    for rank in (0, 1):
        write_task(tmp_path, rank, 5000 * rank, 10, restart=str(rank))
    assert (unstall.load(tmp_path).missing_ranks, compared_value(tmp_path)) == ((0, 1), approx(10))


@pytest.mark.parametrize(("began", "is_mixed"), [(3, True), (11, False)])
def test_processes_that_have_one_rank_at_the_same_time_are_named(tmp_path, began, is_mixed):
    for start in (0, began):
        write_task(tmp_path, 0, start, 10, size=1)
    for notes in (unstall.load(tmp_path).notes, unstall.compare(tmp_path).notes):
        assert any("at the same time as rank 0" in note for note in notes) == is_mixed
