"""One rank that holds up the others."""

from __future__ import annotations

from statistics import median

from unstall.analysis.findings.subject import Fault, Subject

_SLOWER = 1.5
_LEAD_SHARE = 0.1


def straggler_rank(subject: Subject) -> Fault | None:
    """This rank waits for its loader much longer than the others, and they wait for it."""
    steady = subject.observed.loader.steady
    others = [span for peer in subject.peers if peer is not subject.observed and (span := peer.loader.steady)]
    if steady is None or steady.wait_seconds is None or not others or not subject.waits:
        return None
    theirs = median(span.wait_seconds or 0 for span in others)
    held_up = median(span.peer_wait_seconds or 0 for span in others)
    if (
        steady.wait_seconds < _SLOWER * theirs
        or min(steady.wait_seconds - theirs, held_up) < _LEAD_SHARE * steady.seconds
    ):
        return None
    evidence = {
        "host": subject.observed.loader.host,
        "wait_seconds": steady.wait_seconds,
        "others_wait_seconds": theirs,
        "others_held_up_seconds": held_up,
    }
    # Dealt out evenly, each rank would have the mean of the waits.
    saved = (steady.wait_seconds - theirs) * len(others) / (len(others) + 1)
    return Fault("straggler-rank", evidence, saved, subject.top, explains=True)
