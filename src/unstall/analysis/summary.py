"""From a run to its report."""

from __future__ import annotations

from collections import defaultdict

from unstall.analysis import verdicts
from unstall.analysis.batches import roles
from unstall.analysis.batches.batch_times import BatchTimes, measure_batch_times, with_peer_waits
from unstall.analysis.batches.grouping import LoaderRecording, group_by_loader, match_across_ranks, shared_rank_note
from unstall.analysis.batches.roles import assign_roles, feed_same_steps
from unstall.analysis.findings import diagnosis
from unstall.analysis.loaders.figures import measure_loader
from unstall.analysis.loaders.file_calls import add_file_calls
from unstall.analysis.loaders.profile import LoaderProfile
from unstall.analysis.result import Report
from unstall.analysis.stages.totals import measure_stages
from unstall.analysis.system import attempts as system_attempts
from unstall.analysis.system import ranks
from unstall.analysis.system.attempts import incomplete_reason, restart_notes, split_attempts
from unstall.analysis.system.devices import measure_gpus, unread_gpu_notes
from unstall.analysis.system.ranks import missing_ranks_note, unrecorded_ranks
from unstall.analysis.system.resources import cpu_use, describe_hosts, io_totals, memory_use, run_seconds
from unstall.analysis.verdicts import judge_run
from unstall.analysis.what_if.device_limits import limit_peer_waits
from unstall.runfile.codes import CallFlag
from unstall.runfile.events import ROLES, Role
from unstall.runfile.run import Run

_COUNT_ADVICE = "Give unstall.watch(loader, count_fn=...) a function that counts them."
_LEAST_SHARE_OF_STEPS = 0.1
_PARTIAL = (
    "The missing ranks recorded no loader here. If they read data, the others may be waiting for it: run unstall on "
    "each host, and give `unstall report` a folder that holds all their runs."
)


def profile_loaders(
    run: Run, warmup_batches: int | None = None, recordings: list[LoaderRecording] | None = None
) -> list[LoaderProfile]:
    """The run's loaders, or those `found` in it, in the report's order, with their figures but no advice."""
    found = group_by_loader(run) if recordings is None else recordings
    observed = _observe(run, assign_roles(found), warmup_batches)
    return sorted(
        (observed[group] for group in found),
        key=lambda one: (ROLES.index(one.loader.role), one.loader.rank, -one.loader.batches),
    )


def analyse(run: Run, chosen: list[LoaderProfile] | None = None, count_advice: str = _COUNT_ADVICE) -> Report:
    """The report on a run, finished or not; on all its loaders unless some are chosen."""
    calls = add_file_calls(run, io_totals(run), profile_loaders(run) if chosen is None else chosen)
    observed = {one.recording: one for one in calls.loaders}
    found = list(observed)
    main: dict[int, LoaderRecording] = {}
    beside = [main.setdefault(g.source.rank, g) is not g and feed_same_steps(main[g.source.rank], g) for g in found]
    advised = diagnosis.diagnose([observed[group] for group in found], beside)
    decision = judge_run(run, advised.loaders, beside)
    cut_off = incomplete_reason(run)
    notes = [f"{cut_off} The figures cover what was recorded."] if cut_off else []
    partial = missing_ranks_note(run) if chosen is None else None  # a benchmark's trial is a job by itself
    notes += [_PARTIAL] if partial else []
    notes += [note for group in found for note in _notes(observed[group], count_advice)]
    notes += [note for stream in run.streams for note in stream.notes] + calls.notes + restart_notes(run)
    notes += unread_gpu_notes(run) if chosen is None else []  # a benchmark's trials do not ask NVML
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
        exit_status=system_attempts.exit_status(run),
        seconds=run_seconds(run),
        loaders=tuple(advised.loaders),
        findings=advised.findings,
        unchecked=tuple(sorted({code for codes in advised.unchecked.values() for code in codes})),
        memory=memory_use(run),
        cpu=cpu_use(run),
        io=calls.io,
        gpus=measure_gpus(run),
        emulation=run.emulation,
        world_size=ranks.world_size(run) if chosen is None else None,
        missing_ranks=unrecorded_ranks(run) if partial else (),
        notes=tuple(dict.fromkeys(notes)),
    )


def _observe(run: Run, role_of: dict[LoaderRecording, Role], warm: int | None) -> dict[LoaderRecording, LoaderProfile]:
    on_rank: dict[tuple[int, bool], list[LoaderRecording]] = defaultdict(list)
    for group, role in role_of.items():
        on_rank[group.source.rank, role == "train"].append(group)
    most = {rank: max(g.count_batches() for g in some) for (rank, trains), some in on_rank.items() if trains}
    by_name, observed = describe_hosts(run), {}
    attempt_of = {stream.name: at for at, attempt in enumerate(split_attempts(run)) for stream in attempt.streams}

    def observe_one(group: LoaderRecording, batches: BatchTimes) -> LoaderProfile:
        stages = measure_stages(group, batches)
        loader = measure_loader(group, role_of[group], batches, tuple(stage for stage, _ in stages), warm, attempt_of)
        return LoaderProfile(group, loader, batches, stages, by_name[loader.host])

    for same in match_across_ranks(role_of):
        built = [
            measure_batch_times(
                g,
                training=on_rank[g.source.rank, True],
                apart=on_rank[g.source.rank, False],
                background=roles.is_background(g),
                sets_pace=g.count_batches() >= _LEAST_SHARE_OF_STEPS * most.get(g.source.rank, 0),
            )
            for g in same
        ]
        peers = list(map(observe_one, same, with_peer_waits(built)))
        limited = limit_peer_waits([one.batch_times for one in peers], [one.loader for one in peers])
        for one, batches in zip(peers, limited, strict=True):
            observed[one.recording] = one if batches is one.batch_times else observe_one(one.recording, batches)
    return observed


def _notes(observed: LoaderProfile, advice: str) -> list[str]:
    group, loader, notes = observed.recording, observed.loader, []
    if rivals := shared_rank_note(group):
        notes.append(rivals)
    if observed.has_unsampled_workers:
        notes.append(f"{loader.name} has workers that were not sampled, so its stages show only the wait for them.")
    if loader.samples is None:
        notes.append(f"The samples in the batches of {loader.name} could not be counted. {advice}")
    elif group.count_batches(CallFlag.GUESSED):
        notes.append(f"The batches of {loader.name} allow more than one count of their samples. {advice}")
    if loader.num_workers and loader.batches and not group.workers:
        notes.append(f"The workers of {loader.name} were not recorded, as when they start before the recording does.")
    if loader.epoch_count > len(loader.epochs):
        notes.append(
            f"Of the {loader.epoch_count:,} epochs of {loader.name}, the first {len(loader.epochs):,} are listed."
        )
    return notes
