"""Getting other threads' frames is safe, and keeps nothing alive."""

import gc
import sys
import threading
import weakref

import pytest

from unstall.capture.inspection import versions
from unstall.capture.sampler.threads import current_frames


def test_getting_the_frames_keeps_no_variable_alive():
    def step():
        batch = set()
        current_frames()
        return weakref.ref(batch)

    gc.disable()
    try:
        assert step()() is None
    finally:
        gc.enable()


@pytest.mark.skipif(sys.version_info >= (3, 12) or not versions.is_known_interpreter(), reason="no collection there")
def test_walking_another_threads_stack_starts_no_collection():
    arrived, done, collections = threading.Event(), threading.Lock(), []

    def descend(depth):
        return descend(depth - 1) if depth else (arrived.set(), done.acquire())

    def note(phase, info):
        collections.append(phase)

    with done:
        (thread := threading.Thread(target=descend, args=(100,))).start()
        arrived.wait()
        frame, threshold, depth = current_frames()[thread.ident], gc.get_threshold(), 0
        gc.collect()
        gc.set_threshold(50)
        gc.callbacks.append(note)
        while frame is not None:
            frame, depth = frame.f_back, depth + 1
        gc.callbacks.remove(note)
        gc.set_threshold(*threshold)
    thread.join()
    assert (depth > 100, collections) == (True, [])
