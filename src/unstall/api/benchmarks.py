"""The public `bench`, `tune` and `memory_advice`."""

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

from unstall.benchmarking import plan
from unstall.benchmarking.pages import breakdown_rows
from unstall.benchmarking.result import Benchmark, MemoryAdvice
from unstall.benchmarking.session import BenchSession, progress_display
from unstall.benchmarking.trials.job import FunctionOrName, plain_settings, resolve_function, short_name
from unstall.capture import session as capture_session
from unstall.capture.launcher.claim import claim_folder
from unstall.capture.launcher.manifest import build_manifest
from unstall.capture.native.preload import preload_variables
from unstall.common.arguments import check_mapping, check_path, check_tags
from unstall.common.errors import UnstallError, UsageError
from unstall.comparison.gate import is_conclusive
from unstall.report import breakdown
from unstall.runfile.trial import TrialLimits
from unstall.tuning.result import Tuning
from unstall.tuning.tuner import TrainingStep, measure_recorded_step, tune_factory

OptionalPath = str | os.PathLike[str] | None

_CALLS_FOR_ADVICE = 12  # enough readings to tell a leak from a cache
_MAX_STEP_SECONDS = 3600
_MIN_TRIAL_SECONDS = 0.01


class Interrupted(KeyboardInterrupt):
    """Ctrl-C during a benchmark. `result` is the report on the repeats that had ended."""

    def __init__(self, result: Benchmark) -> None:
        super().__init__(f"The repeats that ended are in {result.path}.")
        self.result = result


def bench(
    *factories: plan.FactoryOrLoader | Mapping[str, plan.FactoryOrLoader],
    dataset: FunctionOrName | None = None,
    arguments: Mapping[str, Any] | None = None,
    sweep: Mapping[str, Iterable[Any]] | None = None,
    repeat: int | None = None,
    epochs: int = 1,
    max_time: float | None = None,
    max_batches: int | None = None,
    warmup_time: float | None = None,
    warmup_batches: int | None = None,
    count_fn: FunctionOrName | None = None,
    sync_fn: FunctionOrName | None = None,
    data: plan.DataPaths = None,
    cold: bool = False,
    io: bool = False,
    timeout: float | None = None,
    scenario: str | None = None,
    tags: Mapping[str, object] | None = None,
    csv: OptionalPath = None,
    folder: OptionalPath = None,
    force: bool = False,
    progress: bool = True,
) -> Benchmark:
    """Benchmark loaders, each repeat in a fresh process. A configuration that fails has `error`, and the rest go on.

    A factory is a function that returns an iterable, "FILE.py:NAME", or an iterable that is already built.
    """
    repeat = plan.optional_number("repeat", repeat, 1, plan.MAX_REPEATS, whole=True)
    limits = TrialLimits(
        epochs=epochs,
        max_time=max_time,
        max_batches=max_batches,
        warmup_time=warmup_time,
        warmup_batches=warmup_batches,
    )
    template = plan.make_template(
        limits,
        cold=cold,
        dataset=dataset,
        arguments=_check_arguments(arguments),
        count_fn=count_fn,
        sync_fn=sync_fn,
        environment=preload_variables() if io else {},
        timeout=timeout,
    )
    jobs = plan.plan_jobs(factories, check_mapping("sweep", sweep, '{"num_workers": [0, 2]}'), data, template)
    if csv is not None:
        check_path("csv", csv)
        breakdown.append_rows(csv, [])  # refuses an unusable file before the work is done
    with _open_session(folder, force, scenario, tags) as session:
        try:
            with progress_display(progress) as session.show_progress:
                session.run_rounds(jobs, repeat, is_conclusive)
            session.mark_finished()
        except KeyboardInterrupt:
            raise Interrupted(_report_and_export(session, csv)) from None
        return _report_and_export(session, csv)


def tune(
    factory: FunctionOrName,
    *,
    step_time: float | None = None,
    run: OptionalPath = None,
    max_memory: int | None = None,
    dataset: FunctionOrName | None = None,
    arguments: Mapping[str, Any] | None = None,
    trial_time: float = 2,
    timeout: float | None = None,
    folder: OptionalPath = None,
    force: bool = False,
    progress: bool = True,
) -> Tuning:
    """Find the fewest workers and the least memory that feed a step of `step_time` seconds, or that of a `run`."""
    if (step_time is None) == (run is None):
        raise UsageError("Give either the step's time, as in --step-time 50ms, or a recorded run with --run DIR.")
    max_memory = plan.optional_number("max-memory", max_memory, 1)
    trial_time = plan.require_number("trial-time", trial_time, _MIN_TRIAL_SECONDS)
    if run is None:
        step = TrainingStep(plan.require_number("step-time", step_time, 0, _MAX_STEP_SECONDS), cpu_share=0.0)
    else:
        step = measure_recorded_step(check_path("run", run))
    limits = TrialLimits(
        epochs=plan.MAX_EPOCHS, total_time=trial_time, step_time=step.seconds, step_on_cpu=step.cpu_share
    )
    template = plan.make_template(limits, dataset=dataset, arguments=_check_arguments(arguments), timeout=timeout)
    job, *other_jobs = plan.plan_jobs([factory], {}, None, template)
    if job.is_prebuilt or other_jobs:
        raise UsageError("tune needs one function that builds the loader, so that it can try other settings.")
    with _open_session(folder, force) as session, progress_display(progress) as session.show_progress:
        return tune_factory(session, job, max_memory)


def memory_advice(pipeline: plan.FactoryOrLoader, *batch: object) -> MemoryAdvice:
    """Say where the memory goes: in the pipeline of a factory or iterable, or in a function called on `batch`."""
    name = short_name(pipeline)
    if not batch:
        return _measure_memory(name, pipeline)
    plan.require_function("With a batch, the first argument", pipeline)

    def call_once() -> Iterable[object]:
        function = resolve_function(pipeline)  # type: ignore[arg-type]
        return (function(*batch) for _ in range(1))

    # Memory is read exactly after each epoch, so each call is one epoch.
    advice = _measure_memory(name, {name: call_once}, epochs=_CALLS_FOR_ADVICE, count_fn=lambda _: 1)
    savings = (replace(saving, message=re.sub(r"^batch\b", "result", saving.message)) for saving in advice.savings)
    return replace(advice, savings=tuple(savings))


def _measure_memory(name: str, factory: plan.FactoryOrLoader, **options: Any) -> MemoryAdvice:
    with tempfile.TemporaryDirectory(prefix="unstall-") as folder:
        configuration = bench(factory, repeat=1, folder=folder, progress=False, **options).loaders[0]
    if configuration.memory_advice is None:
        raise UnstallError(f"There is no advice for {name}. {configuration.error}")
    return configuration.memory_advice


def _check_arguments(arguments: object) -> Mapping[str, Any]:
    return check_mapping("arguments", arguments, '{"batch_size": 64}')


@contextlib.contextmanager
def _open_session(
    folder: OptionalPath, force: bool, scenario: str | None = None, tags: Mapping[str, object] | None = None
) -> Iterator[BenchSession]:
    """Claim the folder for a benchmark, and hold it for as long as the block runs."""
    if os.environ.get(capture_session.ENVIRONMENT_TRIAL):
        raise UsageError('The file starts a benchmark as it is imported. Put that under `if __name__ == "__main__":`.')
    program = Path(sys.argv[0] if sys.argv else "")
    command = [program.parent.name if program.name == "__main__.py" else program.name, *sys.argv[1:]]
    labels = {str(key): str(value) for key, value in plain_settings(check_tags(tags)).items()}
    trial_manifest = build_manifest(command, (), None if scenario is None else str(scenario), labels)
    path = None if folder is None else check_path("folder", folder)
    benchmark_manifest = replace(trial_manifest, kind="benchmark")
    with claim_folder(path, benchmark_manifest, force=force, force_name="--force, or force=True") as claimed:
        yield BenchSession(trial_manifest, claimed.folder)


def _report_and_export(session: BenchSession, csv: OptionalPath) -> Benchmark:
    benchmark = session.report()
    try:
        if csv is not None:
            breakdown.append_rows(csv, breakdown_rows(benchmark))
    except UnstallError as error:
        raise UnstallError(
            f"{error} The results are safe; see: unstall report {benchmark.path} --csv PREFIX"
        ) from error
    return benchmark
