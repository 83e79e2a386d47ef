"""How densely to sample: often at first, and ever less as evidence builds up."""

from __future__ import annotations

from typing import NamedTuple

# So much time, over all of a loader's workers, is sampled at the full rate: some 400 samples, enough to
# give a share to within a few points. From then on the gaps grow in step with the time sampled.
_DENSE_NS = 1_600_000_000
_MAX_SLOWDOWN = 50


class Pace(NamedTuple):
    """`age` is how many seconds the run had gathered evidence before this process, one of `peers`, began."""

    age: float = 0
    peers: int = 1

    def slowdown(self, sampled_ns: float) -> int:
        """How many times the shortest gap to leave, once this process's samples stand for `sampled_ns`."""
        return min(1 + int(self.age * 1e9 / 2 + sampled_ns * self.peers) // _DENSE_NS, _MAX_SLOWDOWN)
