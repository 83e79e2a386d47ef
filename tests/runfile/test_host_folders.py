"""The run folders of one job's hosts are read and followed as one run, and other neighbours are not."""

import shutil

import pytest
from synthetic import Synthetic

from unstall.common.errors import RunFileError
from unstall.runfile import hosts, layout
from unstall.runfile.reader import read_run
from unstall.runfile.tail import RunTail
from unstall.runfile.writer import StreamWriter

TASK = {"job": "train", "restart": "0", "counts_restarts": False, "command": "train.py"}


def plant_host(folder, rank, *, host="a", start=0, **task):
    """Write the run of one task, which lasts 10 ns. Without a rank it has no loader."""
    run, system = Synthetic(folder), StreamWriter(str(folder), "system")
    for delay, writer in enumerate((system, run.writer)):
        writer._events[0]["process"].update(host=host, started=delay, unix_offset=start)
    system.event("task", **TASK | task)
    system.add(layout.USAGE, 10, 0, 0, 0, 0, 0, 1)
    system.flush()
    if rank is not None:
        run.epoch(run.source(rank=rank), [1] * 3, 1)
    run.close()
    return run.writer.name, system.name


@pytest.mark.parametrize(
    ("rank", "second", "is_one_run"),
    [
        pytest.param(1, {}, True, id="another rank"),
        pytest.param(None, {}, True, id="no loader"),
        pytest.param(None, {"command": "eval.py"}, False, id="no loader and another command"),
        pytest.param(0, {"restart": "1", "host": "a"}, True, id="counted restart"),
        pytest.param(0, {"restart": "1", "job": "other"}, False, id="restart of another job"),
        pytest.param(0, {}, True, id="moved to another host"),
        pytest.param(0, {"host": "a"}, False, id="run again on the same host"),
        pytest.param(0, {"start": 5}, False, id="at the same time"),
        pytest.param(0, {"counts_restarts": True}, False, id="the scheduler would have counted it"),
        pytest.param(0, {"command": "train.py --lr 2"}, False, id="a sweep"),
    ],
)
def test_neighbouring_folders_are_one_run_only_if_they_are_one_job(tmp_path, rank, second, is_one_run):
    plant_host(tmp_path / "first", 0)
    plant_host(tmp_path / "second", rank, **{"host": "b", "start": 100, **second})
    if is_one_run:
        assert len(read_run(tmp_path).streams) == len(list(RunTail(tmp_path).read())) == 4
    else:
        with pytest.raises(RunFileError, match="is not a run"):
            read_run(tmp_path)


def test_following_refuses_two_separate_runs(tmp_path):
    for start in (0, 100):
        plant_host(tmp_path / f"run{start}", 0, start=start)
    with pytest.raises(RunFileError, match="is not a run"):
        list(RunTail(tmp_path).read())


def test_a_torn_copy_of_a_hosts_folder_adds_nothing(tmp_path):
    consumer, _ = plant_host(tmp_path / "whole", 0)
    torn = shutil.copytree(tmp_path / "whole", tmp_path / "copy") / f"{consumer}.events"
    torn.write_bytes(torn.read_bytes()[:-1])
    run = read_run(tmp_path)
    assert (sorted(len(stream.calls) for stream in run.streams), run.torn) == ([0, 5], ())


def test_a_consumer_belongs_to_the_last_system_stream_before_it_on_its_host(tmp_path):
    expected = dict(plant_host(tmp_path, 0, host=host, start=start) for start, host in [(0, "a"), (1, "b"), (50, "a")])
    matches = hosts.system_stream_by_consumer(read_run(tmp_path).streams)
    assert {consumer: system.name for consumer, system in matches.items()} == expected


def test_a_tail_yields_each_row_once_and_finds_new_streams(tmp_path):
    run = Synthetic(tmp_path)
    source, tail = run.source(), RunTail(tmp_path)

    def grow_and_count_calls(batches):
        run.epoch(source, [1] * batches, 1)
        run.writer.flush()
        return [len(piece.calls) for piece in tail.read()]

    assert [grow_and_count_calls(3), grow_and_count_calls(1), list(tail.read())] == [[5], [3], []]
    tail.close(run.writer.name)
    StreamWriter(str(tmp_path), "worker").flush()
    assert grow_and_count_calls(1) == [0]
