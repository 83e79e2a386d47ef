"""From a run to its report."""

from __future__ import annotations

from collections import defaultdict

from unstall.analysis import (
    attempts,
    batch_times,
    device_limits,
    devices,
    ending,
    groups,
    hosts,
    loaders,
    ranks,
    resources,
    roles,
    verdicts,
)
from unstall.analysis.batch_times import Timeline
from unstall.analysis.file_calls import figures as file_calls
from unstall.analysis.findings import advice
from unstall.analysis.groups import Group
from unstall.analysis.observed import Observed
from unstall.analysis.result import Report
from unstall.analysis.stages import stages_of
from unstall.runfile.codes import Seen
from unstall.runfile.run import ROLES, Role, Run

_COUNT_ADVICE = "Give unstall.watch(loader, count_fn=...) a function that counts them."
_LEAST_SHARE_OF_STEPS = 0.1
_PARTIAL = (
    "The missing ranks recorded no loader here. If they read data, the others may be waiting for it: run unstall on "
    "each host, and give `unstall report` a folder that holds all their runs."
)


def observe(run: Run, warm: int | None = None, found: list[Group] | None = None) -> list[Observed]:
    """The run's loaders, or those `found` in it, in the report's order, with their figures but no advice."""
    found = groups.gather(run) if found is None else found
    observed = _observe(run, roles.assign(found), warm)
    return sorted(
        (observed[group] for group in found),
        key=lambda one: (ROLES.index(one.loader.role), one.loader.rank, -one.loader.batches),
    )


def analyse(run: Run, chosen: list[Observed] | None = None, count_advice: str = _COUNT_ADVICE) -> Report:
    """The report on a run, finished or not; on all its loaders unless some are chosen."""
    calls = file_calls.add(run, resources.io(run), observe(run) if chosen is None else chosen)
    observed = {one.group: one for one in calls.loaders}
    found = list(observed)
    main: dict[int, Group] = {}
    beside = [main.setdefault(g.source.rank, g) is not g and roles.alternates(main[g.source.rank], g) for g in found]
    advised = advice.advise([observed[group] for group in found], beside)
    decision = verdicts.of_run(run, advised.loaders, beside)
    cut_off = ending.cut_off(run)
    notes = [f"{cut_off} The figures cover what was recorded."] if cut_off else []
    partial = ranks.caveat(run) if chosen is None else None  # a benchmark's trial is a job by itself
    notes += [_PARTIAL] if partial else []
    notes += [note for group in found for note in _notes(observed[group], count_advice)]
    notes += [note for stream in run.streams for note in stream.notes] + calls.notes + ending.notes(run)
    notes += devices.notes(run) if chosen is None else []  # a benchmark's trials do not ask NVML
    busy = (one.host.busy_note for one in observed.values() if one.loader.verdict == "input-bound")
    notes += list(filter(None, busy))[:1]
    notes += [f"Not checked, because {reason}: {', '.join(codes)}." for reason, codes in advised.unchecked.items()]
    return Report(
        complete=cut_off is None,
        verdict=decision.verdict,
        reason=f"{decision.reason} {partial}" if partial else decision.reason,
        wait_fraction=decision.wait_fraction,
        max_speedup=verdicts.max_speedup(decision.wait_fraction),
        command=run.manifest.command,
        exit_status=ending.exit_status(run),
        seconds=resources.seconds(run),
        loaders=tuple(advised.loaders),
        findings=advised.findings,
        unchecked=tuple(sorted({code for codes in advised.unchecked.values() for code in codes})),
        memory=resources.memory(run),
        cpu=resources.cpu(run),
        io=calls.io,
        gpus=devices.gpus(run),
        emulation=run.emulation,
        world_size=ranks.world_size(run) if chosen is None else None,
        missing_ranks=ranks.missing(run) if partial else (),
        notes=tuple(dict.fromkeys(notes)),
    )


def _observe(run: Run, role_of: dict[Group, Role], warm: int | None) -> dict[Group, Observed]:
    on_rank: dict[tuple[int, bool], list[Group]] = defaultdict(list)
    for group, role in role_of.items():
        on_rank[group.source.rank, role == "train"].append(group)
    most = {rank: max(g.count() for g in some) for (rank, trains), some in on_rank.items() if trains}
    by_name, observed = hosts.of_run(run), {}
    attempt_of = {stream.name: at for at, attempt in enumerate(attempts.of_run(run)) for stream in attempt.streams}

    def observe_one(group: Group, batches: Timeline) -> Observed:
        stages = stages_of(group, batches)
        loader = loaders.summarise(
            group, role_of[group], batches, tuple(stage for stage, _ in stages), warm, attempt_of
        )
        return Observed(group, loader, batches, stages, by_name[loader.host])

    for same in groups.across_ranks(role_of):
        built = [
            batch_times.build(
                g,
                training=on_rank[g.source.rank, True],
                apart=on_rank[g.source.rank, False],
                background=roles.is_background(g),
                sets_pace=g.count() >= _LEAST_SHARE_OF_STEPS * most.get(g.source.rank, 0),
            )
            for g in same
        ]
        peers = list(map(observe_one, same, ranks.with_peer_waits(built)))
        limited = device_limits.of_peer_waits([one.timeline for one in peers], [one.loader for one in peers])
        for one, batches in zip(peers, limited, strict=True):
            observed[one.group] = one if batches is one.timeline else observe_one(one.group, batches)
    return observed


def _notes(observed: Observed, advice: str) -> list[str]:
    group, loader, notes = observed.group, observed.loader, []
    if rivals := ranks.rivals_note(group):
        notes.append(rivals)
    if observed.is_made_elsewhere:
        notes.append(f"{loader.name} has workers that were not sampled, so its stages show only the wait for them.")
    if loader.samples is None:
        notes.append(f"The samples in the batches of {loader.name} could not be counted. {advice}")
    elif group.count(Seen.GUESSED):
        notes.append(f"The batches of {loader.name} allow more than one count of their samples. {advice}")
    if loader.num_workers and loader.batches and not group.workers:
        notes.append(f"The workers of {loader.name} were not recorded, as when they start before the recording does.")
    if loader.epoch_count > len(loader.epochs):
        notes.append(
            f"Of the {loader.epoch_count:,} epochs of {loader.name}, the first {len(loader.epochs):,} are listed."
        )
    return notes
