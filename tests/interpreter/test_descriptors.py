"""A program may close every descriptor, and use their numbers for files of its own."""

import pytest

TAKES_OVER = """
import gc, os, sys, threading, time, unstall
files = {}

def take_over(first):
    os.closerange(first, 4096)
    files.clear()
    for number in range(20):
        path = f"own{number}"
        files[path] = os.open(path, os.O_RDWR | os.O_CREAT | os.O_TRUNC)
        os.pwrite(files[path], b"mine", 0)

def check():
    gc.collect()
    for path, descriptor in files.items():
        assert os.path.samestat(os.fstat(descriptor), os.stat(path))
        assert os.read(descriptor, 99) == b"mine"

def load(count):
    list(unstall.watch((time.sleep(0.002) for _ in range(count)), name="rows"))
"""


@pytest.mark.parametrize("first", [0, 3])
def test_recording_goes_on_and_leaves_the_new_files_alone(record, first):
    recorded = record(f"""{TAKES_OVER}
def on_a_thread():
    load(10)
    take_over({first})
load(10)
thread = threading.Thread(target=on_a_thread)
thread.start(), thread.join()
load(60)
check()
""")
    assert (recorded.stream.end.error, recorded.batches) == (None, 80)


def test_a_record_block_goes_on_and_leaves_the_new_files_alone(record):
    recorded = record(f"""{TAKES_OVER}
with unstall.record("inner") as recording:
    load(10)
    take_over(3)
    load(10)
check()
report = recording.report()
print(report.complete, sum(loader.batches for loader in report.loaders))
""")
    assert recorded.stdout == "True 20\n"


def test_a_warning_does_not_go_to_a_file_that_has_the_number_of_stderr(record):
    recorded = record(f"""{TAKES_OVER}
from unstall.capture import session
load(5)
take_over(2)
session.current.fail(OSError(28, "No space left on device"))
load(5)
check()
""")
    assert recorded.stream.end is None


def test_stderr_may_stay_closed(record):
    recorded = record(TAKES_OVER + "load(5)\nsys.stderr.close()\nos.close(2)\nload(30)\nprint('done')")
    assert (recorded.stdout, recorded.batches) == ("done\n", 35)
