"""The writer loses nothing, doubles nothing, and leaves the program's descriptors alone."""

import errno
import fcntl
import os
import random
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from synthetic import Synthetic

import unstall
from unstall.runfile import layout, writer
from unstall.runfile.codes import UNKNOWN, CallKind
from unstall.runfile.stream_reader import StreamReader
from unstall.runfile.writer import StreamWriter


def test_rows_and_events_come_back_in_order_across_blocks_and_reads(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "_ROWS_PER_BLOCK", 2)
    monkeypatch.setattr(writer, "_EVENTS_PER_BLOCK", 2)
    stream = StreamWriter(str(tmp_path), "worker", worker=3)
    for number in range(3):
        stream.event("note", text=f"note {number}")
        stream.add(layout.CALLS, number, 9, 1, 1, CallKind.OPENED, 0, 0, 0, 0)
    stream.add_quick(5, 6, [10, 11, 4, 20, 21, 4, 30, 31, 2])
    stream.flush()
    reader = StreamReader(tmp_path / f"{stream.name}.events")
    first = reader.read()
    assert (first.process.worker, first.process.pid, first.notes) == (3, os.getpid(), ("note 0", "note 1", "note 2"))
    assert first.calls["start"].tolist() == [0, 1, 2, 10, 20, 30]
    assert first.calls[-1].tolist() == (30, 31, 5, 6, CallKind.BATCH, 0, 2, UNKNOWN, UNKNOWN)
    assert reader.read() is None
    stream.add(layout.GPU, 40, 0, 50, 60)
    stream.flush()
    second = reader.read()
    assert (second.gpu.tolist(), len(second.calls), second.notes, reader.torn) == ([(40, 0, 50, 60)], 0, (), False)


def test_only_this_hosts_streams_of_one_kind_are_found(tmp_path):
    worker, consumer = (StreamWriter(str(tmp_path), kind) for kind in ("worker", "consumer"))
    worker.flush()
    consumer.flush()
    (tmp_path / "worker-elsewhere-7-0123abcd.events").touch()
    (tmp_path / f"{worker.name} (copy).events").touch()
    assert writer.find_local_streams(str(tmp_path), "worker") == {f"{worker.name}.events": os.getpid()}


@pytest.mark.parametrize(("module", "call"), [(os, "open"), (fcntl, "fcntl"), (os, "lseek"), (os, "write")])
def test_a_file_that_the_program_opens_during_a_flush_is_neither_written_nor_closed(
    tmp_path, monkeypatch, module, call
):
    stream, taken, real = StreamWriter(str(tmp_path), "consumer"), [], getattr(module, call)
    with (tmp_path / "own").open("wb") as own:
        lowest = os.dup(own.fileno())
        os.close(lowest)

        def then_the_program_runs(*arguments):
            result = real(*arguments)
            taken.append(os.dup2(own.fileno(), lowest))
            return result

        with ThreadPoolExecutor(1) as pool, monkeypatch.context() as patch:
            patch.setattr(module, call, then_the_program_runs)
            pool.submit(stream.flush).result()
        assert os.path.sameopenfile(taken[0], own.fileno())
        os.close(taken[0])
    stream.flush()
    assert (tmp_path / "own").read_bytes() == b""
    assert next(tmp_path.glob("consumer-*")).read_bytes().count(b'"process"') == 1


@pytest.mark.parametrize("seed", range(6))
def test_writes_that_fail_now_and_then_lose_and_double_nothing(tmp_path, monkeypatch, seed):
    chance, run, real_write = random.Random(seed), Synthetic(tmp_path), os.write

    def flaky(descriptor, data):
        written = real_write(descriptor, data[: chance.randint(1, len(data))])
        if chance.random() < 0.3:
            raise OSError(errno.EIO, "Input/output error")
        return written

    source = run.source()
    with monkeypatch.context() as patch:
        patch.setattr(os, "write", flaky)
        for _ in range(10):
            run.epoch(source, [1] * 7, 2)
            run.writer.flush()
    report = unstall.load(run.close())
    assert (report.complete, report.loaders[0].batches, report.loaders[0].samples) == (True, 70, 280)


def test_a_writer_keeps_only_so_much(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "_MAX_UNWRITTEN_BYTES", 2000)
    stream = writer.StreamWriter(str(tmp_path / "missing"), "consumer")
    stream.flush()
    stream.event("note", text="x" * 2000)
    with pytest.raises(FileNotFoundError):
        stream.flush()


@pytest.mark.parametrize("cause", ["age", "end"])
def test_a_writer_gives_up_after_ten_minutes_or_at_its_end(tmp_path, monkeypatch, cause):
    stream, pauses = StreamWriter(str(tmp_path / "missing"), "consumer"), []
    clock = SimpleNamespace(monotonic=lambda: 1, sleep=pauses.append)
    monkeypatch.setattr(writer, "time", clock)
    stream.flush()
    clock.monotonic = lambda: 600
    stream.flush()
    if cause == "age":
        clock.monotonic = lambda: 602
    else:
        stream.event("end", time=0)
    with pytest.raises(FileNotFoundError):
        stream.flush()
    assert len(pauses) == (2 if cause == "end" else 0)
