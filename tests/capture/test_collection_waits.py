"""A garbage collection that unstall's own work sets off counts as a wait, and does not swallow signals."""

import functools
import gc
import signal
import threading
import time

import numpy as np
import pytest

import unstall
from unstall.capture.sampler.clocks import GarbageCollectionClock


def test_a_collection_that_falls_in_our_own_work_on_a_batch_is_part_of_its_wait(recorded):
    class Slow:
        def __del__(self):
            time.sleep(0.03)

    def count(batch):
        garbage = Slow()
        garbage.cycle = garbage
        del garbage
        gc.collect(0)
        return 1

    def loop():
        for _ in unstall.watch([[0]], count_fn=count):
            pass

    assert recorded(loop).loaders[0].wait_seconds >= 0.03


@pytest.mark.slow
def test_a_collection_is_part_of_the_wait_at_whichever_allocation_it_starts(recorded):
    thresholds, pause = gc.get_threshold(), 0.02
    collected = []

    class Slow:
        def __del__(self):
            time.sleep(pause)
            if threading.current_thread() is threading.main_thread():
                collected.append(True)

    def batches(allocations):
        gc.collect(0)
        collected.clear()
        garbage = Slow()
        garbage.cycle = garbage
        del garbage
        gc.set_threshold(gc.get_count()[0] + allocations, 10**6)
        yield np.zeros(2)

    def loop(allocations):
        nonlocal was_held_up
        try:
            for _ in unstall.watch(batches(allocations)):
                was_held_up = bool(collected)
                gc.set_threshold(*thresholds)
        finally:
            gc.set_threshold(*thresholds)

    waits, was_held_up = {}, False
    for allocations in range(1, 50, 3):
        loader = recorded(functools.partial(loop, allocations)).loaders[0]
        if was_held_up:
            waits[allocations] = loader.wait_seconds - (loader.freeing_seconds or 0)
    assert waits and [allocations for allocations, wait in waits.items() if wait < pause] == []


@pytest.mark.slow
@pytest.mark.timeout(60, method="thread")
def test_a_signal_during_a_collection_still_reaches_the_program():
    def interrupt(*_):
        raise KeyboardInterrupt

    heap = [[] for _ in range(500_000)]
    collections, handler = GarbageCollectionClock(), signal.signal(signal.SIGALRM, interrupt)
    others, gc.callbacks[:] = gc.callbacks[:], gc.callbacks[-1:]
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.002)
            gc.collect()
            len(heap)
    finally:
        gc.callbacks[:] = others
        collections.close()
        signal.signal(signal.SIGALRM, handler)
