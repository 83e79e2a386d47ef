"""A fork finds no thread of unstall's, and recording goes on after it."""

import signal

import pytest

FORKS = """
import os, time, unstall, warnings
warnings.simplefilter("always")

def fork():
    if (child := os.fork()) == 0:
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
"""


@pytest.mark.parametrize("action", ["always", "error"])
def test_no_warning_in_the_trainer(run_source, action):
    program = f"""
warnings.simplefilter({action!r})
for _ in unstall.watch(fork() for _ in range(100)):
    fork()
"""
    outcome = run_source(FORKS + program)
    assert "Warning" not in outcome.stderr and outcome.loader.batches == 100


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_no_warning_for_workers_or_in_them(run_source, context):
    pytest.importorskip("torch")
    program = f"""
from torch.utils.data import DataLoader

def collate(items):
    fork()
    return items

if __name__ == "__main__":
    # One batch each: after its first, a worker has a thread of its own that sends them.
    list(DataLoader(range(2), num_workers=2, collate_fn=collate, multiprocessing_context={context!r}))
"""
    outcome = run_source(FORKS + program, env={"OMP_NUM_THREADS": "1"})
    assert "fork()" not in outcome.stderr and outcome.loader.batches == 2


def test_a_warning_that_the_program_has_earned_stays(run_source):
    program = """
import sys, threading
threading.Thread(target=time.sleep, args=(60,), daemon=True).start()
with warnings.catch_warnings(record=True) as caught:
    list(unstall.watch(fork() for _ in range(3)))
print([warning.filename for warning in caught] == [__file__] * (3 if sys.version_info >= (3, 12) else 0))
"""
    assert run_source(FORKS + program).stdout == "True\n"


@pytest.mark.parametrize("meanwhile", ["time.sleep(0.01)", "fork(); time.sleep(0.01)"])
def test_batches_are_written_after_a_fork_without_another_batch(run_source, meanwhile):
    program = f"""
import glob
size = lambda: os.path.getsize(glob.glob("run0/consumer-*")[0])
batches = iter(unstall.watch(range(9)))
for _ in range(5):
    next(batches)
fork()
for _ in range(2):
    before, deadline = size(), time.monotonic() + 3
    while size() == before and time.monotonic() < deadline:
        {meanwhile}
os.kill(os.getpid(), 9)
"""
    assert run_source(FORKS + program, status=-signal.SIGKILL).loader.batches == 5
