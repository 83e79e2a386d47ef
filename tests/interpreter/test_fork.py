"""A fork finds no thread of unstall's, and recording goes on after it."""

import signal
import sys

import pytest

FORKS = """
import os, sys, time, unstall, warnings

def fork():
    if (child := os.fork()) == 0:
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
"""


def test_only_a_thread_of_the_program_earns_a_warning(record):
    recorded = record(f"""{FORKS}
import threading
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    for _ in unstall.watch(fork() for _ in range(20)):
        fork()
    print(len(caught))
    threading.Thread(target=time.sleep, args=(60,), daemon=True).start()
    list(unstall.watch(fork() for _ in range(3)))
print([warning.filename for warning in caught] == [__file__] * (3 if sys.version_info >= (3, 12) else 0))
""")
    assert (recorded.stdout, recorded.batches) == ("0\nTrue\n", 23)


@pytest.mark.skipif(sys.version_info < (3, 12), reason="Python warns about threads from 3.12 on")
def test_no_warning_for_workers_or_in_them(record):
    pytest.importorskip("torch")
    program = f"""{FORKS}
from torch.utils.data import DataLoader
warnings.simplefilter("always")

def collate(items):
    fork()
    return items

# Each worker makes one batch: after its first, it has a thread of its own that sends them.
list(DataLoader(range(2), num_workers=2, collate_fn=collate, multiprocessing_context="fork"))
"""
    recorded = record(program, env={"OMP_NUM_THREADS": "1"})
    assert "fork()" not in recorded.stderr and recorded.batches == 2


@pytest.mark.parametrize("meanwhile", ["time.sleep(0.01)", "fork(); time.sleep(0.01)"])
def test_batches_are_written_after_a_fork_without_another_batch(record, meanwhile):
    program = f"""{FORKS}
import glob
from unstall.capture import session
size = lambda: os.path.getsize(glob.glob("run/consumer-*")[0])
batches = iter(unstall.watch(range(9)))
for _ in range(5):
    next(batches)
fork()
for note in ("one flush", "and the next"):
    before, deadline = size(), time.monotonic() + 30
    session.current.recorder.note(note)
    while size() == before:
        assert time.monotonic() < deadline
        {meanwhile}
os.kill(os.getpid(), 9)
"""
    assert record(program, status=-signal.SIGKILL).batches == 5
