"""A program may close every descriptor, and use their numbers for files of its own."""

import pytest

TAKES_OVER = """
import contextlib, gc, os, threading, time, unstall
files = {}

def take_over(first):
    os.closerange(first, 4096)
    files.clear()
    for number in range(20):
        path = f"own{number}"
        files[path] = os.open(path, os.O_RDWR | os.O_CREAT | os.O_TRUNC)
        os.pwrite(files[path], b"mine", 0)

def check():
    for path, descriptor in files.items():
        assert os.path.samestat(os.fstat(descriptor), os.stat(path))
        assert os.read(descriptor, 99) == b"mine"

def load(count):
    list(unstall.watch((time.sleep(0.002) for _ in range(count)), name="rows"))
"""


def batches(report):
    return sum(loader.batches for loader in report.loaders)


@pytest.mark.parametrize("first", [0, 3])
def test_recording_goes_on_and_leaves_the_new_files_alone(run_source, first):
    program = f"""
def on_a_thread():
    load(20)
    take_over({first})
load(20)
thread = threading.Thread(target=on_a_thread)
thread.start(), thread.join()
load(200)
gc.collect()
check()
"""
    report = run_source(TAKES_OVER + program).report
    assert (report.complete, batches(report)) == (True, 240)


def test_so_it_does_inside_record(run_source):
    outcome = run_source(f"""{TAKES_OVER}
with unstall.record("inner") as recording:
    load(20)
    take_over(3)
    load(20)
gc.collect()
check()
report = recording.report()
print(report.complete, sum(loader.batches for loader in report.loaders))
""")
    assert outcome.stdout == "True 40\n"


def test_a_warning_does_not_go_to_a_file_that_has_stderr_s_number(run_source):
    program = """
from unstall.capture import session
load(5)
take_over(2)
session.current.fail(OSError(28, "No space left on device"))
load(5)
check()
"""
    assert not run_source(TAKES_OVER + program).report.complete


def test_stderr_may_stay_closed(run_source):
    outcome = run_source(TAKES_OVER + "import sys\nload(5)\nsys.stderr.close()\nos.close(2)\nload(100)\nprint('done')")
    assert (outcome.stdout, batches(outcome.report)) == ("done\n", 105)
