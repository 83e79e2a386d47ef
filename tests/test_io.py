"""`--io`: the calls that it records, against planted ones and against strace."""

import json
import re
import shutil
import subprocess
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np
import pyarrow
import pytest
from emulating import emulate
from pyarrow import parquet
from support import TESTS, cli, profile, write
from synthetic import MS, TRAINS, Synthetic

import unstall
from unstall.analysis.summary import analyse
from unstall.capture.launcher import preload
from unstall.runfile.codes import OPERATIONS
from unstall.runfile.reader import read_run
from unstall.runfile.run import IoLog


def by_name(listed):
    return {Path(one.name).name: one for one in listed}


@pytest.mark.parametrize(
    "flags", [[], ["-O2", "-D_FORTIFY_SOURCE=2", "-D_FILE_OFFSET_BITS=64"]], ids=["plain", "fortified"]
)
def test_native_calls_are_exact_across_threads_signals_fork_exec_and_a_kill(tmp_path, flags):
    subprocess.run(
        ["cc", *flags, "-w", "-pthread", "-o", tmp_path / "calls", TESTS / "programs/file_calls.c"], check=True
    )
    for name in ("shared", "after_exec"):
        (tmp_path / name).write_bytes(bytes(1000))
    plain = subprocess.run(["./calls"], cwd=tmp_path, capture_output=True, text=True)
    (tmp_path / "posix").unlink()
    outcome = profile(tmp_path / "run", "--io", "--", "./calls", cwd=tmp_path, status=-9)
    assert outcome.stdout == plain.stdout and "fsync(file) 0 33" in plain.stdout
    log = min(read_run(outcome.folder).io, key=lambda log: log.calls["start"][0])

    def calls(name):
        rows = log.calls[["file", "operation", "offset", "size"]].tolist()
        return [
            (OPERATIONS[op - 1], at, size) for file, op, at, size in rows if log.paths[file] == str(tmp_path / name)
        ]

    assert calls("posix") == [
        *(("open", -1, 0), ("write", 0, 1000), ("fsync", -1, 0), ("seek", 100, 0), ("read", 100, 50)),
        *(("read", 150, 30), ("pread", 900, 100), ("stat", -1, 0), ("mmap", 0, 1000), ("seek", 150, -22)),
        *(("pwrite", 2000, 10), ("close", -1, 0)),
    ]
    assert calls("missing") == [("open", -1, -2)]
    assert calls("stdio") == [
        ("fopen", -1, 0),
        ("fwrite", 0, 300),
        ("fseek", 200, 0),
        ("fread", 200, 100),
        ("fclose", -1, 0),
    ]
    files, interrupts = by_name(outcome.report.io.files), int(re.search(r"interrupts (\d+)", outcome.stderr)[1])
    assert files["shared"].operations == {"open": 1, "pread": 100_000 + interrupts}
    assert (files["shared"].read_bytes, files["after_exec"].read_bytes) == (100_000 + 2 * interrupts, 7)


READERS = """
    import h5py, os, pyarrow.parquet, subprocess
    with h5py.File("data/a.h5") as file:
        [file["x"][row] for row in (5, 90, 6, 40)]
    pyarrow.parquet.read_table("data/a.parquet")
    os.chdir("data")
    with open("./a.bin", "rb") as file:
        file.read(10), subprocess.run(["true"]), file.seek(50_000), file.read()
"""
SYSTEM_CALLS = {
    "openat": "open",
    "pread64": "pread",
    "lseek": "seek",
    **dict.fromkeys(("stat", "lstat", "fstat", "newfstatat", "statx"), "stat"),
}


@pytest.mark.skipif(not shutil.which("strace"), reason="strace is not installed")
def test_counts_and_bytes_equal_straces(tmp_path):
    (data := tmp_path / "data").mkdir()
    with h5py.File(data / "a.h5", "w") as file:
        file.create_dataset("x", data=np.arange(1e5).reshape(100, -1), chunks=(4, 1000))
    parquet.write_table(
        pyarrow.table({"a": np.arange(10**5), "b": np.ones(10**5)}), data / "a.parquet", row_group_size=9999
    )
    (data / "a.bin").write_bytes(bytes(200_000))
    traced = [
        "strace",
        "-ff",
        "-y",
        "-s0",
        "-o",
        "trace",
        "-e",
        "openat,close,read,pread64,lseek,%%stat",
        sys.executable,
    ]
    outcome = profile(tmp_path / "run", "--io", "--", *traced, write(tmp_path / "read.py", READERS), cwd=tmp_path)
    lines = [line for path in tmp_path.glob("trace.*") for line in path.read_text().splitlines()]
    for name in ("a.h5", "a.parquet", "a.bin"):
        own = [re.fullmatch(r"(\w+)\(.*= (\d+).*", line).groups() for line in lines if f"/{name}" in line]
        ours = by_name(outcome.report.io.files)[name]
        assert ours.operations == Counter(SYSTEM_CALLS.get(call, call) for call, _ in own)
        assert ours.read_bytes == sum(int(result) for call, result in own if "read" in call) > 0


STAGES = """
    import os, sys, numpy, torch
    class Pairs:
        def __len__(self):
            return 200
        def __getitem__(self, index):
            return numpy.frombuffer(self.picture(index)[:1000] + größe(index), "u1").copy()
        def picture(self, index):
            with open(f"class{index % 10}/{index}.jpg", "rb", buffering=0) as file:
                return file.read(4000) + file.read(4000)
    def größe(index):
        file = os.open("sizes.bin", os.O_RDONLY)
        try:
            return os.pread(file, 24, 24 * (index * 37 % 200) + 24)
        finally:
            os.close(file)
    if __name__ == "__main__":
        for start in (None, "fork", "spawn"):
            workers = {"num_workers": bool(start), "multiprocessing_context": start}
            for batch in torch.utils.data.DataLoader(Pairs(), 4, **workers):
                open("log.txt", "a").write("step")
"""


def test_calls_go_to_their_loader_stage_and_kind_of_file(tmp_path, run_source):
    for index in range(200):
        write(tmp_path / f"class{index % 10}" / f"{index}.jpg", "x" * 8000)
    (tmp_path / "sizes.bin").write_bytes(bytes(5000))
    outcome = run_source(STAGES, options=["--io"])
    report, io = outcome.report, outcome.loader.io
    picture, size = (next(one for one in io.stages if one.name.endswith(name)) for name in ("picture", "größe"))
    assert (picture.files, picture.operations["read"], picture.read_bytes) == (200, 1200, 4_800_000)
    assert (picture.request_bytes.p50, picture.sequential_fraction) == (4000, 1)
    assert (size.files, size.operations["pread"], size.request_bytes.max, size.sequential_fraction) == (1, 600, 24, 0)
    assert 0 < picture.latency.p50 <= picture.latency.p99 < 1 and size.location.startswith("train.py:1")
    assert io.delivered_bytes == 600 * 1024 and io.written_bytes < 100
    assert by_name(report.io.files)["log.txt"].written_bytes == 600
    assert [one.files for one in report.io.kinds if one.name == f"{tmp_path}/*/*.jpg"] == [200]
    assert re.search(r"Pairs read 4.8 MB to deliver 614 kB", outcome.stderr)


def test_findings_use_the_counts(tmp_path, run_source):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset(
            "x", data=np.random.default_rng(0).random((128, 1000)), chunks=(64, 1000), compression="gzip"
        )
    source = """
        import h5py, unstall
        def read(row):
            with h5py.File("a.h5") as file:
                return file["x"][row : row + 1]
        for batch in unstall.watch(read(row) for row in range(128)):
            pass
    """
    outcome = run_source(source, options=["--io"])
    found = {finding.code: finding.evidence for finding in outcome.report.findings}
    assert found["read-amplification"]["read_bytes"] == round(outcome.loader.io.read_bytes / 128) > 400_000
    assert found.get("reopened-files", {"opens": 128})["opens"] == 128


def test_bench_and_emulate_take_it_too(tmp_path):
    write(tmp_path / "rows.txt", "x" * 1000)
    write(tmp_path / "make.py", "def make():\n    return ([open('rows.txt', 'rb').read()] for _ in range(20))")
    done = cli("bench", "make.py:make", "--io", "--repeat", 1, "--json", cwd=tmp_path)
    assert json.loads(done.stdout)["loaders"][0]["io"]["read_bytes"] == 20_000
    report = json.loads(emulate(tmp_path, "--io", "--json", ranks=2).stdout)
    stored = sum(path.stat().st_size for path in (tmp_path / "data" / "train").iterdir())
    assert [loader["io"]["read_bytes"] for loader in report["loaders"]] == [stored, stored]


def test_a_log_that_cannot_grow_costs_only_the_rest_of_the_calls(run_source):
    source = """
        import os, resource
        file = os.open("train.py.copy", os.O_RDWR | os.O_CREAT)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
        print(sum(os.pwrite(file, b"x", 0) for _ in range(10_000)))
    """
    outcome = run_source(source, options=["--io"])
    assert outcome.printed == 10_000 and 100 < outcome.report.io.calls.written_bytes < 3000
    assert "figures on them are too low" in " ".join(outcome.report.notes)
    log = next(outcome.folder.glob("*.calls"))
    log.write_bytes(log.read_bytes()[:1000])
    assert outcome.report.io.calls.written_bytes < 20
    log.write_bytes(b"damaged!" + log.read_bytes()[8:])
    with pytest.raises(unstall.UnstallError, match="damaged"):
        unstall.load(outcome.folder)


def test_without_a_library_it_says_what_is_missing(tmp_path, monkeypatch):
    monkeypatch.setattr(preload, "_LIBRARY", tmp_path / "none.so")
    with pytest.raises(unstall.UnstallError, match="no C compiler"):
        unstall.bench([1, 2], io=True, folder=tmp_path / "out")
    assert list(tmp_path.iterdir()) == []


def test_a_library_in_a_folder_with_a_space_is_loaded(tmp_path, monkeypatch):
    (tmp_path / "my env").mkdir()
    monkeypatch.setattr(preload, "_LIBRARY", Path(shutil.copy(preload._LIBRARY, tmp_path / "my env")))
    maps = subprocess.run(
        [shutil.which("cat"), "/proc/self/maps"], env=preload.variables(), capture_output=True, text=True
    )
    assert "my env/libunstall_io.so" in maps.stdout


def planted(folder, calls, sampled=()):
    """50 batches that take 10 ms in `load`. Each makes these calls: function, file, operation, ms, thread."""
    synthetic = Synthetic(folder)
    source = synthetic.source(num_workers=0)
    files = {"glances": 0, "passing": 0, "reopened": 0, "reopened_files": 0, "name": None, "bytes": 0}
    synthetic.epoch(source, [10] * 50, step=1, flags=TRAINS, after={1: lambda: synthetic.look(source, files=files)})
    synthetic.spend(source, "load", cpu=500)
    for function, line in sampled:
        id_, at = next(synthetic.ids), {"module": "train", "file": "/p/train.py", "short_file": "train.py"}
        synthetic.writer.event("frame", id=id_, at={**at, "function": function, "line": line, "origin": "user"})
        synthetic.writer.event("stack", id=id_, frames=[id_])
    run = read_run(synthetic.close())
    process, paths = run.streams[0].process, sorted({call[1] for call in calls})
    rows = [
        (start, start + 10_000, paths.index(path), 0, 4096 * (name == "read"), thread or process.pid, number)
        for batch in range(50)
        for _, path, name, at, thread in calls
        for start, number in [(round((11 * batch + at) * MS), OPERATIONS.index(name) + 1)]
    ]
    columns = [(name, "i8") for name in ("start", "end", "file", "offset", "size", "thread", "operation")]
    stacks = {at: (("/p/train.py", 7, call[0]),) if call[0] else () for at, call in enumerate(calls * 50)}
    log = IoLog(process.host, process.pid, np.array(rows, columns), dict(enumerate(paths)), stacks, False)
    return analyse(replace(run, io=(log,)))


def reading(function, path, first, last):
    return [(function, path, name, at, 0) for name, at in (("open", first), ("read", first + 0.02), ("close", last))]


def test_reopening_is_counted_for_the_stage_that_is_blamed(tmp_path):
    others = [*reading("label", "/d/b.txt", 0.1, 0.2), *reading("label", "/d/b.txt", 0.3, 0.4)]
    report = planted(tmp_path, [*others, *reading("load", "/d/a.h5", 1, 9)])
    assert [f.message for f in report.findings if f.code == "reopened-files"] == ["load opens a.h5 50 times."]
    assert {kind.name for kind in report.io.kinds} == {"/d/a.h5", "/d/b.txt"}


def test_time_with_no_file_open_is_not_blamed_on_reopening(tmp_path):
    codes = [finding.code for finding in planted(tmp_path, reading("load", "/d/a.h5", 1, 1.1)).findings]
    assert "slow-stage" in codes and "reopened-files" not in codes


def test_a_thread_is_native_only_if_it_never_shows_a_frame(tmp_path):
    report = planted(tmp_path, [("load", "/d/a", "read", 1, 7), ("", "/d/a", "read", 2, 7), ("", "/d/b", "read", 3, 8)])
    reads = {stage.name: stage.operations["read"] for stage in report.loaders[0].io.stages}
    assert reads == {"load": 100, "threads of native code": 50}


def test_of_methods_with_one_name_a_call_goes_to_the_nearest(tmp_path):
    sampled = [("Near.fetch", 8), *((f"Far{line}.fetch", line) for line in range(20, 60))]
    report = planted(tmp_path, reading("fetch", "/d/a", 1, 2), sampled)
    assert [stage.name for stage in report.loaders[0].io.stages] == ["Near.fetch"]


def test_the_tables_sum_up_what_has_no_row_and_leave_out_trifles(tmp_path):
    calls = [(f"f{at}", f"/d/{at}.x{at}", "read", at, 0) for at in range(7)]
    shown = unstall.render(planted(tmp_path, [*calls, ("realpath", "/usr", "stat", 8, 0)] * 2), "text")
    assert len(re.findall(r"2 others +2 ms +819 kB", shown)) == 2 and "realpath" not in shown


def test_a_source_is_not_said_to_be_uncalled_if_the_record_is_cut_off(tmp_path):
    run = Synthetic(tmp_path, sources=("get_batch",))
    run.writer.flush()
    assert "no call of get_batch is on record" in unstall.load(tmp_path).reason


def test_a_limit_on_address_space_is_left_to_the_program(tmp_path):
    program = "open('data', 'w').write('x'); import mmap; print(len(mmap.mmap(-1, 600 << 20)) >> 20)"
    command = ["sh", "-c", 'ulimit -v 900000; exec "$@"', "sh", sys.executable, "-c", program]
    outcome = profile(tmp_path / "run", "--io", "--", *command, cwd=tmp_path)
    assert (outcome.printed, outcome.report.io.calls.written_bytes) == (600, 1)
