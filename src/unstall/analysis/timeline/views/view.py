"""From a run to its view. Everything that is drawn shares one budget, so more ranks mean coarser lanes."""

from __future__ import annotations

from unstall.analysis.loaders.profile import LoaderProfile
from unstall.analysis.system.attempts import system_streams_by_host
from unstall.analysis.timeline.tracks import clocks
from unstall.analysis.timeline.views import curves, flames, lanes
from unstall.analysis.timeline.views.records import Track, View
from unstall.common import units
from unstall.runfile.run import Run

_MAX_TRACKS, _MAX_WORKERS, _MAX_WORKERS_EACH, _MAX_FLAMES = 128, 1024, 64, 4
# For a whole page. A stretch takes about 20 bytes, a point 17 and a node 80.
_STRETCHES, _POINTS, _NODES = 100_000, 40_000, 4000
_MAX_STRETCHES, _MAX_POINTS = 40_000, 4000  # of one lane and one curve
_LOOP_WEIGHT = 4  # a loop's stretches for each of a worker's
_ALL_TIMED = 0.9


def of_run(run: Run, observed: list[LoaderProfile], sharing: int = 1) -> View:
    """`observed` is in the report's order. `sharing` is the number of views on the page."""
    clock, fed = clocks.of_run(run), [one for one in observed if one.loader.batches]
    ranked = sorted(fed, key=lambda one: (one.loader.role != fed[0].loader.role, -(one.loader.wait_seconds or 0)))
    room, workers = _MAX_WORKERS, {}
    for one in ranked[:_MAX_TRACKS]:
        workers[one] = min(len(lanes.worker_streams(one)), _MAX_WORKERS_EACH, room)
        room -= workers[one]
    shown = [one for one in fed if one in workers]
    hosts = {one.loader.host for one in shown}
    systems = {host: stream for host, stream in system_streams_by_host(run).items() if len(stream.usage)}
    systems = {host: stream for host, stream in systems.items() if host in hosts} or dict(list(systems.items())[:1])
    stretches = _STRETCHES // sharing // max(_LOOP_WEIGHT * len(shown) + sum(workers.values()), 1)
    points = min(_POINTS // sharing // max(2 * (len(shown) + len(systems)), 1), _MAX_POINTS)
    titles = {one: _title(one, fed) for one in shown}
    # Each loader on the rank where it waits most.
    worst = {(one.source.key, one.loader.role): one for one in reversed(ranked[:_MAX_TRACKS])}
    burning = [one for one in ranked if worst.get((one.source.key, one.loader.role)) is one][:_MAX_FLAMES]
    trees = (flames.of_loader(one.recording, titles[one], _NODES // sharing // len(burning)) for one in burning)
    left_out = len(fed) - len(shown)
    return View(
        tracks=[_track(one, titles[one], clock, workers[one], stretches, points) for one in shown],
        first=shown.index(ranked[0]) if shown else 0,
        hosts={host: curves.of_host(stream, clock, points) for host, stream in systems.items()},
        flames=list(filter(None, trees)),
        note=f"Left out: {units.count(left_out, 'loader')} or ranks that matter less." if left_out else "",
    )


def _title(one: LoaderProfile, every: list[LoaderProfile]) -> str:
    loader = one.loader
    role = f" ({loader.role})" * any(o.loader.role != loader.role and o.loader.name == loader.name for o in every)
    return f"rank {loader.rank}: " * any(other.loader.rank for other in every) + loader.name + role


def _track(one: LoaderProfile, title: str, clock: clocks.Clock, workers: int, stretches: int, points: int) -> Track:
    loop, stalls = lanes.of_loop(one, title, clock, min(_LOOP_WEIGHT * stretches, _MAX_STRETCHES))
    streams = lanes.worker_streams(one)
    drawn = list(streams.items())[:workers]
    timed = sum(len(worker.work) for worker in one.recording.workers)
    notes = {
        "A background thread read this loader, so its lane has that work, and not the trainer's wait.": (
            not one.batch_times.wait_is_known
        ),
        f"The workers' lanes have only the {units.count(timed, 'batch', 'batches')} that were timed there.": (
            0 < timed < _ALL_TIMED * one.loader.batches
        ),
        f"{workers} of its {len(streams)} workers are drawn.": workers < len(streams),
    }
    return Track(
        host=one.loader.host,
        loop=loop,
        workers=[lanes.of_worker(*worker, clock, min(stretches, _MAX_STRETCHES // _LOOP_WEIGHT)) for worker in drawn],
        curves=curves.of_loader(one, clock, points),
        stalls=stalls,
        note=" ".join(note for note, applies in notes.items() if applies),
    )
