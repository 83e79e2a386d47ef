import time

import pytest
from growing_runs import FakeClock

from unstall.live import follower


@pytest.fixture
def clock(monkeypatch):
    """Give the follower a clock that stands still until the test moves it."""
    fake = FakeClock(unix_start=time.time())
    monkeypatch.setattr(follower, "time", fake)
    return fake
