"""The tasks and restarts of one job add up to one set of figures."""

import pytest
from pytest import approx
from synthetic import MS, Synthetic

import unstall
from unstall.analysis.system.resources import describe_hosts
from unstall.capture.launcher.claim import claim_folder
from unstall.capture.launcher.manifest import build_manifest
from unstall.live.follower import Follower
from unstall.runfile import layout, reader
from unstall.runfile.writer import StreamWriter

GB = 10**9


def plant_task(folder, rank, began, seconds, *, host="a", status=0, cores=(0, 1), memory=GB, first=10):
    """Write a task that keeps one core busy, and has the same pid and clock readings after a restart."""

    def placed(writer, delay):
        writer._events[0]["process"].update(host=host, pid=7 + rank, started=delay, unix_offset=began * 1000 * MS)
        return writer

    run, system = Synthetic(folder, cores=2), placed(StreamWriter(str(folder), "system"), 0)
    placed(run.writer, 1)
    run.epoch(run.source(rank=rank), [first] + [10] * (10 * seconds - 1), 90)
    system.event("setup", cores=cores)
    system.event("card", index=0, name="GPU", uuid=f"GPU-{rank}")
    for second in range(seconds + 1):
        now = second * 1000 * MS
        system.add(layout.USAGE, now, memory, memory, now, 100 * second, 0, 1)
        system.add(layout.MACHINE, now, now, -1, -1, -1, -1)
    if status is not None:
        system.event("end", time=now, status=status, error="SIGTERM" if status else None)
        run.close()
    run.writer.flush()
    system.flush()


@pytest.mark.parametrize("host", ["a", "b"])
@pytest.mark.parametrize("status", [-15, None])
def test_the_time_between_restarts_is_in_no_figure(tmp_path, host, status):
    plant_task(tmp_path, 0, 0, 10, status=status)
    plant_task(tmp_path, 0, 5000, 30, host=host)
    report = unstall.load(tmp_path)
    (loader,) = report.loaders
    assert (report.complete, report.exit_status, report.seconds, report.cpu.cores_used) == (True, 0, 40, 1)
    assert (loader.batches, loader.seconds, loader.wait_fraction) == (400, approx(40), approx(0.1))
    assert (report.memory.peak_bytes, report.io.read_bytes) == (GB, 4000)


def test_the_warm_up_after_a_restart_is_no_steady_wait(tmp_path):
    for began in (0, 5000):
        plant_task(tmp_path, 0, began, 10, first=9000)
    (loader,) = unstall.load(tmp_path).loaders
    assert (loader.steady.batches, loader.steady.wait_fraction) == (196, approx(0.1))
    assert loader.wait_seconds == approx(19.98)


def test_a_restarted_job_is_followed_to_the_end_of_its_last_attempt(tmp_path):
    plant_task(tmp_path, 0, 0, 10, status=None)
    follower = Follower(tmp_path, 1)
    assert follower.read().is_running
    plant_task(tmp_path, 0, 5000, 10, host="b")
    status = follower.read()
    assert (status.is_running, status.loaders[0].totals.batches) == (False, 200)
    with claim_folder(tmp_path / "next", build_manifest(["train"]), force=False) as claimed:
        plant_task(claimed.folder, 0, 0, 10)
        assert Follower(claimed.folder, 1).read().is_running


def test_the_tasks_of_a_host_are_added_up(tmp_path):
    for rank in range(4):
        plant_task(tmp_path, rank, 0, 10, cores=(2 * rank, 2 * rank + 1))
    report, host = unstall.load(tmp_path), describe_hosts(reader.read_run(tmp_path))["a"]
    assert (report.seconds, report.memory.peak_bytes, report.memory.average_bytes) == (10, 4 * GB, 4 * GB)
    assert (report.cpu.cores_used, report.cpu.cores_available, [gpu.index for gpu in report.gpus]) == (
        4,
        8,
        [0, 1, 2, 3],
    )
    assert (host.cores, host.ranks, host.other_load) == (8, 4, 0)


def test_a_host_whose_clock_is_wrong_is_no_restart(tmp_path):
    plant_task(tmp_path, 0, 0, 10, status=-15)
    plant_task(tmp_path, 1, 5000, 10, host="b")
    report = unstall.load(tmp_path)
    assert (report.seconds, report.complete) == (10, False)
