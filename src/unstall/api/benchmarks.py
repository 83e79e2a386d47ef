"""`bench`, `tune` and `memory_advice`."""

from __future__ import annotations

import contextlib
import os
import re
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from unstall.benchmarking import factories, plan
from unstall.benchmarking.job import Named
from unstall.benchmarking.progress import shown
from unstall.benchmarking.result import Benchmark, MemoryAdvice, Tuning
from unstall.benchmarking.sitting import Sitting
from unstall.capture import session
from unstall.capture.launcher import claim, manifest, preload
from unstall.common import arguments as common_arguments
from unstall.common.errors import UnstallError, UsageError
from unstall.report import breakdown
from unstall.runfile.trial import Limits
from unstall.tuning import tuner

Folder = str | os.PathLike[str] | None
_CALLS_FOR_ADVICE = 12
_MAX_STEP_SECONDS = 3600


class Interrupted(KeyboardInterrupt):
    """Ctrl-C, with the report on the repeats that had ended."""

    def __init__(self, result: Benchmark) -> None:
        super().__init__(f"The repeats that ended are in {result.path}.")
        self.result = result


def bench(
    *factories: plan.Source | Mapping[str, plan.Source],
    dataset: Named | None = None,
    arguments: Mapping[str, Any] | None = None,
    sweep: Mapping[str, Iterable[Any]] | None = None,
    repeat: int | None = None,
    epochs: int = 1,
    max_time: float | None = None,
    max_batches: int | None = None,
    warmup_time: float | None = None,
    warmup_batches: int | None = None,
    count_fn: Named | None = None,
    sync_fn: Named | None = None,
    data: plan.Data = None,
    cold: bool = False,
    io: bool = False,
    timeout: float | None = None,
    scenario: str | None = None,
    tags: Mapping[str, object] | None = None,
    csv: Folder = None,
    folder: Folder = None,
    force: bool = False,
    progress: bool = True,
) -> Benchmark:
    """Benchmark loaders, each repeat in a fresh process. A configuration that fails has `error`, and the rest go on.

    A factory is a function that returns an iterable, "FILE.py:NAME", or an iterable that is already built.
    """
    repeat = plan.optional_number("repeat", repeat, 1, plan.MAX_REPEATS, whole=True)
    limits = Limits(
        epochs=epochs,
        max_time=max_time,
        max_batches=max_batches,
        warmup_time=warmup_time,
        warmup_batches=warmup_batches,
    )
    common = plan.common(
        limits,
        cold=cold,
        dataset=dataset,
        arguments=_arguments(arguments),
        count_fn=count_fn,
        sync_fn=sync_fn,
        variables=preload.variables() if io else {},
        timeout=timeout,
    )
    jobs = plan.jobs(factories, common_arguments.mapping("sweep", sweep, '{"num_workers": [0, 2]}'), data, common)
    if csv is not None:
        common_arguments.path("csv", csv)
        breakdown.append(csv, None)
    with _sitting(folder, force, scenario, tags) as sitting:
        try:
            with shown(progress) as sitting.show:
                sitting.run_rounds(jobs, repeat)
            sitting.finish()
        except KeyboardInterrupt:
            raise Interrupted(_exported(sitting, csv)) from None
        return _exported(sitting, csv)


def tune(
    factory: Named,
    *,
    step_time: float | None = None,
    run: Folder = None,
    max_memory: int | None = None,
    dataset: Named | None = None,
    arguments: Mapping[str, Any] | None = None,
    trial_time: float = 2,
    timeout: float | None = None,
    folder: Folder = None,
    force: bool = False,
    progress: bool = True,
) -> Tuning:
    """Find the fewest workers and the least memory that feed a step of `step_time` seconds, or that of a `run`."""
    if (step_time is None) == (run is None):
        raise UsageError("Give either the step's time, as in --step-time 50ms, or a recorded run with --run DIR.")
    step_time = plan.optional_number("step-time", step_time, 0, _MAX_STEP_SECONDS)
    max_memory = plan.optional_number("max-memory", max_memory, 1)
    trial_time = plan.number("trial-time", trial_time, 0.01)
    seconds, on_cpu = (step_time or 0, 0.0) if run is None else tuner.step_of(common_arguments.path("run", run))
    limits = Limits(epochs=plan.MAX_EPOCHS, total_time=trial_time, step_time=seconds, step_on_cpu=on_cpu)
    common = plan.common(limits, dataset=dataset, arguments=_arguments(arguments), timeout=timeout)
    job, *others = plan.jobs([factory], {}, None, common)
    if job.live or others:
        raise UsageError("tune needs one function that builds the loader, so that it can try other settings.")
    with _sitting(folder, force) as sitting, shown(progress) as sitting.show:
        return tuner.Tuner(sitting, job, max_memory).run()


def memory_advice(pipeline: plan.Source, *batch: object) -> MemoryAdvice:
    """Where the memory goes: in a factory's or an iterable's pipeline, or in a function that is called on `batch`."""
    if batch:
        plan.check_function("With a batch, the first argument", pipeline)
    name = factories.name_of(pipeline)

    def calls() -> Iterable[object]:
        function = factories.resolve(pipeline)  # type: ignore[arg-type]
        return (function(*batch) for _ in range(1))

    with tempfile.TemporaryDirectory(prefix="unstall-") as folder:
        # Memory is read exactly after each epoch, so each call is one.
        options: dict[str, Any] = {"epochs": _CALLS_FOR_ADVICE, "count_fn": lambda _: 1} if batch else {}
        result = bench({name: calls} if batch else pipeline, repeat=1, folder=folder, progress=False, **options)
    if (advice := result.loaders[0].memory_advice) is None:
        raise UnstallError(f"There is no advice for {name}. {result.loaders[0].error}")
    if not batch:
        return advice
    return replace(
        advice, savings=tuple(replace(s, message=re.sub(r"^batch\b", "result", s.message)) for s in advice.savings)
    )


def _arguments(given: object) -> Mapping[str, Any]:
    return common_arguments.mapping("arguments", given, '{"batch_size": 64}')


@contextlib.contextmanager
def _sitting(
    folder: Folder,
    force: bool,
    scenario: str | None = None,
    tags: Mapping[str, object] | None = None,
) -> Iterator[Sitting]:
    if os.environ.get(session.ENVIRONMENT_TRIAL):
        raise UsageError('The file starts a benchmark as it is imported. Put that under `if __name__ == "__main__":`.')
    program = Path(sys.argv[0] if sys.argv else "")
    command = [program.parent.name if program.name == "__main__.py" else program.name, *sys.argv[1:]]
    labels = {str(key): str(value) for key, value in factories.as_plain(common_arguments.tags(tags)).items()}
    described = manifest.describe(command, (), None if scenario is None else str(scenario), labels)
    path, whole = (
        None if folder is None else common_arguments.path("folder", folder),
        replace(described, kind="benchmark"),
    )
    with claim.claimed(path, whole, force=force, force_name="--force, or force=True") as held:
        yield Sitting(described, held.folder)


def _exported(sitting: Sitting, csv: Folder) -> Benchmark:
    result = sitting.report()
    try:
        if csv is not None:
            breakdown.append(csv, result)
    except UnstallError as error:
        raise UnstallError(f"{error} The results are safe; see: unstall report {result.path} --csv PREFIX") from error
    return result
