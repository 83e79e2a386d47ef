"""Throughput that is not all useful."""

from __future__ import annotations

from collections import defaultdict

from unstall.analysis.findings.subject import Fault, Subject

_NOTABLE_PADDING = 0.25  # padding each batch to its longest commonly costs up to this


def duplicate_samples(subject: Subject) -> Fault | None:
    """Several workers or ranks deliver the same samples in one epoch."""
    repeats, observed = subject.repeats, subject.observed
    if repeats is None or not repeats.fraction:
        return None
    evidence = {
        "duplicate_share": repeats.fraction,
        "matches": repeats.matches,
        "compared": repeats.compared,
        "ranks": len(subject.peers) if observed.loader.role == "train" else 1,
        "streams": observed.source.num_workers if observed.source.iterable else None,
    }
    stream = next(
        (
            stage
            for stage in observed.loader.stages
            if str(stage.function).endswith(".__iter__") and "torch/" not in str(stage.location)
        ),
        None,
    )
    return Fault("duplicate-samples", evidence, repeats.fraction * observed.loader.seconds, stream)


def duplicate_randomness(subject: Subject) -> Fault | None:
    """Workers draw from generators that were seeded alike. Evaluation often wants just that."""
    observed = subject.observed
    owners: dict[tuple[str, int, int, str | None], list[int]] = defaultdict(list)
    for worker in observed.recording.workers if observed.loader.role != "eval" else ():
        for generator in worker.setup.generators if worker.setup else ():
            for kind, value in enumerate((generator.state, generator.lineage)):
                # A job that is restarted may well begin with the same seeds.
                owners[generator.name, kind, value, worker.process.consumer].append(worker.process.worker or 0)
    shared = [(len(set(ids)), len(ids), key[0]) for key, ids in owners.items() if len(ids) > 1]
    if not shared:
        return None
    workers, processes, name = max(shared)
    evidence = {"generator": name, "workers": workers, "across_epochs": processes > workers}
    return Fault("duplicate-randomness", evidence)


def padding_waste(subject: Subject) -> Fault | None:
    """Much of each batch is padding, and the step is taken to cost as much for it as for tokens."""
    observed = subject.observed
    padding = observed.loader.padding_fraction
    if padding is None or padding < _NOTABLE_PADDING:
        return None
    widths = {batch.slots // batch.samples for batch in observed.sampled_batches if batch.slots and batch.samples}
    evidence = {"padding_share": padding, "fixed_width": widths.pop() if len(widths) == 1 else None}
    return Fault("padding-waste", evidence, padding * float(observed.batch_times.step.sum()))
