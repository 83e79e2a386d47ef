"""The time until memory is full is given only from enough evidence. The growth itself is always reported."""

import pytest
from synthetic import Synthetic

import unstall
from unstall.live.follower import Follower
from unstall.runfile import layout
from unstall.runfile.writer import StreamWriter

GB = 10**9


def leak(folder, seconds, gained):
    """Two processes leak alike, from 1 GB together. `gained` gives one's bytes by the part of the run that is over."""
    run = Synthetic(folder, memory_limit_bytes=25 * GB)
    source, system = run.source(), StreamWriter(str(folder), "system")

    def look(part):
        run.look(source, memory=GB // 2 + round(gained(part)))
        system.add(layout.USAGE, run.now, GB + 2 * round(gained(part)), 0, 0, 0, 0, 2)

    run.epoch(source, [0] * 100, step=seconds * 10, after={at: lambda at=at: look(at / 99) for at in range(100)})
    system.flush()
    return run.close()


@pytest.mark.parametrize(
    ("seconds", "gained", "left"),
    [
        (60, lambda part: 2 * GB * part, 300),
        (1.3, lambda part: 2 * GB * part, None),
        (60, lambda part: GB / 10 * part, None),
        (60, lambda part: 2 * GB * (1 - 0.1**part), None),
    ],
    ids=["a leak", "too short", "too far off", "slowing down"],
)
def test_the_report(tmp_path, seconds, gained, left):
    [finding] = unstall.load(leak(tmp_path, seconds, gained)).findings
    assert finding.code == "memory-growth" and ("25 GB" in finding.message) is bool(left)
    assert finding.evidence["seconds_left"] == (left and pytest.approx(left, rel=0.05))


@pytest.mark.parametrize(("seconds", "is_given"), [(1.3, False), (20, True)])
def test_a_growing_run(tmp_path, seconds, is_given):
    [host] = Follower(leak(tmp_path, seconds, lambda part: 2 * GB * part), 1).read().hosts
    assert (host.seconds_left is not None) is is_given
