import itertools

import pytest
from recorder_support import FakeClock, read_streams

from unstall.capture import session
from unstall.capture.recorder import workers  # noqa: F401 - the fake clock goes into the modules that are loaded
from unstall.capture.recorder.process import current_recorder
from unstall.capture.sampler import clocks
from unstall.capture.sampler.background_thread import BackgroundThread
from unstall.capture.sampler.timer import SampleTimer
from unstall.capture.sources import function_calls, watched  # noqa: F401


@pytest.fixture
def clock(monkeypatch):
    clock, preemptions = FakeClock(), itertools.count()
    clock.install(monkeypatch)
    monkeypatch.setattr(clocks.RunQueueClock, "waited_ns", lambda _: clock.queued)
    monkeypatch.setattr(clocks, "count_context_switches", lambda: (0, next(preemptions)))
    return clock


@pytest.fixture
def recorder(tmp_path, monkeypatch, clock):
    """This process's recorder, on the fake clock, with neither a timer nor a background thread."""
    monkeypatch.setattr(BackgroundThread, "start", lambda _: None)
    monkeypatch.setattr(SampleTimer, "create", lambda _: None)
    monkeypatch.setattr(session, "current", session.Session(str(tmp_path), ""))
    recorder = current_recorder()
    yield recorder
    recorder.close()


@pytest.fixture
def finish(recorder, tmp_path):
    """A function that ends the recording, which must not have failed, and returns its stream."""

    def finish():
        recorder.close()
        (stream,) = read_streams(tmp_path)
        assert not recorder.session.failed, stream.notes
        return stream

    return finish
