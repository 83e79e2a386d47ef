"""Runs that a test extends between readings, and a clock that it sets."""

import time

from synthetic import TRAINS, Synthetic

from unstall.runfile.codes import CallKind


class GrowingRun(Synthetic):
    """One long epoch of the loader `self.loader`, to which batches are added. Times are in milliseconds."""

    def __init__(self, folder, name="Images", settings=None, **machine):
        super().__init__(folder, **machine)
        self.loader = self.source(name, **settings or {})
        self.call(self.loader, 1, CallKind.OPENED, 0)

    def add_batches(self, count, wait, step, samples=4):
        for _ in range(count):
            self.call(self.loader, 1, CallKind.BATCH, wait, step, samples, TRAINS)
        self.writer.flush()
        return self


class FakeClock:
    """Stands in for the module `time`. `on_sleep` is called after each sleep."""

    strftime = staticmethod(time.strftime)

    def __init__(self, unix_start):
        self.seconds = self.cpu_seconds = 0.0
        self.sleeps, self.on_sleep = [], lambda: None
        self._unix_start = unix_start

    def monotonic(self):
        return self.seconds

    def monotonic_ns(self):
        return round(self.seconds * 1e9)

    def time(self):
        return self._unix_start + self.seconds

    def thread_time(self):
        return self.cpu_seconds

    def sleep(self, seconds):
        self.seconds += seconds
        self.sleeps.append(seconds)
        self.on_sleep()
