"""The interpreter's settings and builtins read as they do without unstall."""

import subprocess
import sys

import pytest

# The batches are made by a pool, whose thread is sampled.
POOLED = """
import gc, sys, time, unstall
from concurrent.futures import ThreadPoolExecutor

def load(work, seconds=0.2):
    def repeat():
        until = time.monotonic() + 0.02
        while time.monotonic() < until:
            work()
    with ThreadPoolExecutor(1) as pool:
        list(unstall.watch(pool.submit(repeat).result() for _ in range(int(seconds / 0.02))))
"""


def test_the_switch_interval_is_the_programs_own(record):
    program = """
from sys import getswitchinterval as get
seen = set()
def look():
    seen.update((sys.getswitchinterval(), get()))
def change():
    for interval in (0.002, 0.003):
        sys.setswitchinterval(interval)
        sum(range(20_000))
        assert round(sys.getswitchinterval(), 5) == interval
load(look)
print(seen)
load(change)
seen.clear()
load(look)
time.sleep(0.1)
look()
print([round(interval, 5) for interval in seen])
"""
    assert record(POOLED + program).stdout == "{0.005}\n[0.003]\n"


def test_the_collector_is_on_or_off_as_the_program_set_it(record):
    program = """
import threading
from unstall.capture.sampler.threads import current_frames

def look_without_rest():
    while not done:
        current_frames()

def switch():
    for turn, expected in ((gc.disable, False), (gc.enable, True)):
        turn()
        assert all(gc.isenabled() is expected for _ in range(500))

done = False
sys.setswitchinterval(1e-6)
threading.Thread(target=look_without_rest).start()
try:
    load(switch, 0.4)
finally:
    done = True
"""
    assert record(POOLED + program).batches == 20


def test_builtins_stay_builtins(record, tmp_path):
    pytest.importorskip("dill")
    program = """
import _signal, cloudpickle, copy, dill, inspect, os, pickle, posix, signal
load(time.time)
for function in (os._exit, sys.getswitchinterval, sys.setswitchinterval, signal.set_wakeup_fd, _signal.signal):
    print(function, type(function), function.__qualname__, function.__module__, function.__doc__)
    print(function.__text_signature__, function.__text_signature__ and inspect.signature(function))
    print([module.dumps(function) for module in (pickle, cloudpickle, dill)], copy.deepcopy(function) is function)
for call in (os._exit, lambda: sys.setswitchinterval(0), lambda: signal.signal(signal.SIGKILL, print)):
    try:
        call()
    except Exception as error:
        print(repr(error), len(inspect.trace()) if sys.version_info >= (3, 11) else "")
print(os._exit is posix._exit, flush=True)
os._exit(status=3)
"""
    recorded = record(POOLED + program, status=3)
    plain = subprocess.run([sys.executable, "train.py"], cwd=tmp_path, capture_output=True, text=True)
    assert (recorded.stdout, recorded.batches) == (plain.stdout, 10)
