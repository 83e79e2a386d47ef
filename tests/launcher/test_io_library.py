"""The library of `--io` records the calls that a program makes, and changes nothing that the program sees."""

import json
import re
import shutil
import signal
import subprocess
import sys
from collections import Counter
from pathlib import Path

import h5py
import numpy as np
import pyarrow
import pytest
from emulating import emulate
from launching import run_quietly
from pyarrow import parquet
from support import cli, write

import unstall
from unstall.capture.native import preload
from unstall.capture.native.preload import preload_variables
from unstall.runfile.codes import OPERATIONS
from unstall.runfile.reader import read_run

PROGRAMS = Path(__file__).with_name("programs")


def by_name(files):
    return {Path(file.name).name: file for file in files}


@pytest.mark.parametrize(
    "flags",
    [pytest.param([], marks=pytest.mark.slow), ["-O2", "-D_FORTIFY_SOURCE=2", "-D_FILE_OFFSET_BITS=64"]],
    ids=["plain", "fortified"],
)
def test_native_calls_are_exact_across_threads_signals_fork_exec_and_a_kill(tmp_path, flags):
    subprocess.run(["cc", *flags, "-w", "-pthread", "-o", tmp_path / "calls", PROGRAMS / "file_calls.c"], check=True)
    for name in ("shared", "after_exec"):
        (tmp_path / name).write_bytes(bytes(1000))
    plain = subprocess.run(["./calls"], cwd=tmp_path, capture_output=True, text=True)
    (tmp_path / "posix").unlink()
    outcome = run_quietly(tmp_path, "--io", "--", "./calls", status=-9)
    assert outcome.stdout == plain.stdout and "fsync(file) 0 33" in plain.stdout
    log = min(read_run(outcome.folder).io, key=lambda log: log.calls["start"][0])

    def calls(name):
        rows = log.calls[["file", "operation", "offset", "size"]].tolist()
        return [
            (OPERATIONS[code - 1], offset, size)
            for file, code, offset, size in rows
            if log.paths[file] == str(tmp_path / name)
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


@pytest.mark.slow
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
    outcome = run_quietly(tmp_path, "--io", "--", *traced, write(tmp_path / "read.py", READERS))
    lines = [line for path in tmp_path.glob("trace.*") for line in path.read_text().splitlines()]
    for name in ("a.h5", "a.parquet", "a.bin"):
        own = [re.fullmatch(r"(\w+)\(.*= (\d+).*", line).groups() for line in lines if f"/{name}" in line]
        ours = by_name(outcome.report.io.files)[name]
        assert ours.operations == Counter(SYSTEM_CALLS.get(call, call) for call, _ in own)
        assert ours.read_bytes == sum(int(result) for call, result in own if "read" in call) > 0


@pytest.mark.slow
def test_bench_and_emulate_take_it_too(tmp_path):
    write(tmp_path / "rows.txt", "x" * 1000)
    write(tmp_path / "make.py", "def make():\n    return ([open('rows.txt', 'rb').read()] for _ in range(20))")
    done = cli("bench", "make.py:make", "--io", "--repeat", 1, "--json", cwd=tmp_path)
    assert json.loads(done.stdout)["loaders"][0]["io"]["read_bytes"] == 20_000
    report = json.loads(emulate(tmp_path, "--io", "--json", ranks=2).stdout)
    stored = sum(path.stat().st_size for path in (tmp_path / "data" / "train").iterdir())
    assert [loader["io"]["read_bytes"] for loader in report["loaders"]] == [stored, stored]


@pytest.mark.usefixtures("without_bytecode")
def test_a_log_that_cannot_grow_costs_only_the_rest_of_the_calls(tmp_path):
    source = """
        import os, resource
        file = os.open("train.py.copy", os.O_RDWR | os.O_CREAT)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
        print(sum(os.pwrite(file, b"x", 0) for _ in range(10_000)))
    """
    outcome = run_quietly(tmp_path, "--io", write(tmp_path / "train.py", source))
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
        [shutil.which("cat"), "/proc/self/maps"], env=preload_variables(), capture_output=True, text=True
    )
    assert "my env/libunstall_io.so" in maps.stdout


def test_a_limit_on_address_space_is_left_to_the_program(tmp_path):
    program = "open('data', 'w').write('x'); import mmap; print(len(mmap.mmap(-1, 600 << 20)) >> 20)"
    command = ["sh", "-c", 'ulimit -v 900000; exec "$@"', "sh", sys.executable, "-c", program]
    outcome = run_quietly(tmp_path, "--io", "--", *command)
    assert (outcome.printed, outcome.report.io.calls.written_bytes) == (600, 1)


TOO_LOW = "figures on them are too low"


@pytest.mark.parametrize("blocks", [1, 100])
@pytest.mark.usefixtures("without_bytecode")
def test_only_its_own_files_can_take_a_native_program_past_a_size_limit(tmp_path, blocks):
    (tmp_path / "data").write_bytes(bytes(5000))
    # The second command must still die of its own large file.
    copy = f"ulimit -c 0; ulimit -f {blocks}; dd if=data bs=1 status=none; exec dd if=/dev/zero of=large count=999"
    outcome = run_quietly(tmp_path, "--io", "--", "sh", "-c", copy, status=-signal.SIGXFSZ)
    assert outcome.stdout == "\0" * 5000 and TOO_LOW in " ".join(outcome.report.notes)


NEARLY_FULL_DISK = """
    #include <sys/statfs.h>
    int fstatfs(int file, struct statfs *disk)
    {
        *disk = (struct statfs){.f_bsize = 4096, .f_blocks = 1000000, .f_bavail = FREE_BLOCKS};
        return 0;
    }
"""


@pytest.mark.parametrize("free_blocks", [0, 100])
def test_the_log_leaves_a_nearly_full_disk_to_the_program(tmp_path, free_blocks):
    source, library = write(tmp_path / "disk.c", NEARLY_FULL_DISK), tmp_path / "disk.so"
    subprocess.run(["cc", "-shared", "-fPIC", f"-DFREE_BLOCKS={free_blocks}", "-o", library, source], check=True)
    (tmp_path / "data").write_bytes(bytes(5000))
    command = ["dd", "if=data", "bs=1", "status=none"]
    outcome = run_quietly(tmp_path, "--io", "--", *command, env={"LD_PRELOAD": str(library)})
    [log] = outcome.folder.glob("*.calls")
    assert outcome.stdout == "\0" * 5000 and TOO_LOW in " ".join(outcome.report.notes)
    assert log.stat().st_size == pytest.approx(free_blocks * 4096 / 10, abs=48)


def test_descriptors_that_the_program_reuses_stay_its_own(tmp_path):
    source = PROGRAMS / "reused_descriptors.c"
    subprocess.run(["cc", "-w", "-pthread", "-o", tmp_path / "reuse", source], check=True)
    outcome = run_quietly(tmp_path, "--io", "--", "./reuse")
    assert (outcome.printed, outcome.report.io.calls.operations["pread"]) == (0, 500_000)


USES_EVERY_SIGNAL = """
    import faulthandler, signal
    print([line for line in open("/proc/self/status") if line.startswith(("SigCgt", "SigBlk"))])
    with open("stacks", "w+") as stacks:
        for number in range(signal.SIGRTMIN, signal.SIGRTMAX + 1):
            faulthandler.register(number, stacks, all_threads=False)
            signal.raise_signal(number)
        def read_late():
            open("late", "w").write("x")
        read_late()
        stacks.seek(0)
        print(stacks.read().count("Stack"), flush=True)
    faulthandler.unregister(signal.SIGRTMAX - 5)
    signal.raise_signal(signal.SIGRTMAX - 5)
"""


def test_stacks_are_taken_without_using_any_signal(tmp_path):
    script, status = write(tmp_path / "train.py", USES_EVERY_SIGNAL), -(signal.SIGRTMAX - 5)
    outcome = run_quietly(tmp_path, "--io", script, status=status)
    plain = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True)
    assert (outcome.stdout, status) == (plain.stdout, plain.returncode)
    [log] = read_run(outcome.folder).io
    assert "read_late" in {stack[0].function for stack in log.stacks.values() if stack}


PAIRS = """
    import os, sys, numpy, unstall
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
    def make_loader(start_method):
        if start_method == "watch":
            batches = (numpy.stack([Pairs()[first + n] for n in range(4)]) for first in range(0, 200, 4))
            return unstall.watch(batches, name="Pairs")
        import torch
        return torch.utils.data.DataLoader(Pairs(), 4, num_workers=1, multiprocessing_context=start_method)
    if __name__ == "__main__":
        for start_method in sys.argv[1:]:
            for batch in make_loader(start_method):
                open("log.txt", "a").write("step")
"""


@pytest.mark.parametrize("methods", [["watch"] * 2, pytest.param(["fork", "spawn"], marks=pytest.mark.slow)], ids=str)
def test_calls_go_to_their_loader_stage_and_kind_of_file(tmp_path, methods):
    for index in range(200):
        write(tmp_path / f"class{index % 10}" / f"{index}.jpg", "x" * 8000)
    (tmp_path / "sizes.bin").write_bytes(bytes(5000))
    report = run_quietly(tmp_path, "--io", write(tmp_path / "train.py", PAIRS), *methods).report
    io = report.loaders[0].io
    picture, size = (next(stage for stage in io.stages if stage.name.endswith(name)) for name in ("picture", "größe"))
    assert (picture.files, picture.operations["read"], picture.read_bytes) == (200, 800, 3_200_000)
    assert (picture.request_bytes.p50, picture.sequential_fraction) == (4000, 1)
    assert (size.files, size.operations["pread"], size.request_bytes.max, size.sequential_fraction) == (1, 400, 24, 0)
    assert 0 < picture.latency.p50 <= picture.latency.p99 and size.location.startswith("train.py:1")
    assert io.delivered_bytes == 400 * 1024 and io.written_bytes < 100
    assert by_name(report.io.files)["log.txt"].written_bytes == 400
    assert [kind.files for kind in report.io.kinds if kind.name == f"{tmp_path}/*/*.jpg"] == [200]
    assert "Pairs read 3.2 MB to deliver 410 kB" in unstall.render(report, "text")


def test_read_amplification_is_found_from_the_logged_bytes(tmp_path):
    (tmp_path / "rows.bin").write_bytes(bytes(500_000))
    source = """
        import numpy, time, unstall
        def read(row):
            time.sleep(0.002)
            with open("rows.bin", "rb", buffering=0) as file:
                return numpy.frombuffer(file.read(500_000), "u1")[None, :8000].copy()
        for batch in unstall.watch(read(row) for row in range(128)):
            pass
    """
    report = run_quietly(tmp_path, "--io", write(tmp_path / "train.py", source)).report
    evidence = {finding.code: finding.evidence for finding in report.findings}
    assert evidence["read-amplification"]["read_bytes"] == 500_000
