"""The library of `--io` changes nothing that the program sees."""

import signal
import subprocess
import sys

import pytest
from support import TESTS, cli, profile, write

from unstall.runfile.reader import read_run

TOO_LOW = "figures on them are too low"


@pytest.mark.parametrize("blocks", [1, 100])
def test_a_file_size_limit_does_not_kill_a_native_program(tmp_path, blocks):
    (tmp_path / "data").write_bytes(bytes(5000))
    copy = f"ulimit -f {blocks}; exec dd if=data bs=1 status=none"
    outcome = profile(tmp_path / "run", "--io", "--", "sh", "-c", copy, cwd=tmp_path)
    assert outcome.stdout == "\0" * 5000 and TOO_LOW in " ".join(outcome.report.notes)


def test_the_program_still_dies_of_its_own_large_file(tmp_path):
    copy = "ulimit -c 0; ulimit -f 1; exec dd if=/dev/zero of=large bs=100 count=100"
    profile(tmp_path / "run", "--io", "--", "sh", "-c", copy, cwd=tmp_path, status=-signal.SIGXFSZ)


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
    outcome = profile(tmp_path / "run", "--io", "--", *command, cwd=tmp_path, env={"LD_PRELOAD": str(library)})
    [log] = outcome.folder.glob("*.calls")
    assert outcome.stdout == "\0" * 5000 and TOO_LOW in " ".join(outcome.report.notes)
    assert log.stat().st_size == pytest.approx(free_blocks * 4096 / 10, abs=48)


def test_descriptors_that_the_program_reuses_stay_its_own(tmp_path):
    source = TESTS / "programs/reused_descriptors.c"
    subprocess.run(["cc", "-w", "-pthread", "-o", tmp_path / "reuse", source], check=True)
    outcome = profile(tmp_path / "run", "--io", "--", "./reuse", cwd=tmp_path)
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
        print(stacks.read().count("Stack"))
"""


def test_stacks_are_taken_without_any_signal_of_the_programs(tmp_path, run_source):
    outcome = run_source(USES_EVERY_SIGNAL, options=["--io"])
    plain = subprocess.run([sys.executable, "train.py"], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert outcome.stdout == plain.stdout
    [log] = read_run(outcome.folder).io
    assert "read_late" in {stack[0][2] for stack in log.stacks.values() if stack}


def test_an_unhandled_real_time_signal_ends_the_program(tmp_path):
    write(tmp_path / "train.py", "import signal; signal.raise_signal(signal.SIGRTMAX - 5)")
    assert cli("run", "--io", "train.py", cwd=tmp_path).returncode == -(signal.SIGRTMAX - 5)
