"""Predict a change from one recorded run, then make the change and run it without unstall.

The peer is the rule of thumb: loading scales with the workers up to the cores, and overlaps the step.
"""

import argparse
import multiprocessing
import os
import statistics
import tempfile
import warnings
from dataclasses import replace

from common import print_table, progress
from pipelines import Setting, train

import unstall

PIPELINES = {
    "CPU-bound": [
        (Setting("jpeg", 0.015, 0), [{"num_workers": 1}, {"num_workers": 2}, {"num_workers": 8}, {"speedup": 2}]),
        (Setting("jpeg", 0.008, 2), [{"num_workers": 0}, {"num_workers": 4}, {"removed": True}]),
        (Setting("jpeg", 0.008, 2, cores=1), [{"cores": 2}]),
        (Setting("jpeg", 0.02, 1, step_on_cpu=True), [{"num_workers": 0}, {"num_workers": 4}]),
        (Setting("python", 0.01, 0), [{"num_workers": 2}]),
        (Setting("python", 0.01, 1), [{"num_workers": 2}, {"speedup": 2}]),
    ],
    "latency-bound": [
        (Setting("remote", 0.01, 0, batches=40), [{"num_workers": 4}]),
        (Setting("remote", 0.01, 2), [{"num_workers": 1}, {"num_workers": 8}, {"speedup": 2}]),
        (Setting("remote", 0.03, 4), [{"accelerator_speedup": 2}]),
    ],
    "heavy-tailed": [
        (Setting("tail", 0.012, 2, batches=80), [{"num_workers": 4}, {"prefetch_factor": 8}, {"in_order": False}]),
        (Setting("tail", 0.012, 4, batches=120), [{"in_order": False}, {"prefetch_factor": 1}]),
    ],
    "hand-off-bound": [
        (Setting("frames", 0.008, 1, batches=100), [{"num_workers": 2}, {"num_workers": 0}]),
        (Setting("frames", 0.008, 0, batches=100), [{"num_workers": 2}]),
        (Setting("boxes", 0.02, 2, batches=40), [{"num_workers": 0}, {"num_workers": 4}, {"accelerator_speedup": 2}]),
    ],
    "start-up-bound": [(Setting("index", 0.01, 2, batches=15, epochs=6), [{"persistent_workers": True}])],
}


def apply_change(setting: Setting, change: dict) -> Setting:
    if "accelerator_speedup" in change:
        return replace(setting, step=setting.step / 2)
    if "speedup" in change or "removed" in change:
        return replace(setting, top=0.5 if "speedup" in change else 0)
    return replace(setting, **change)


def train_in_new_process(setting: Setting, folder: str | None = None) -> float:
    def run() -> None:
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: setting.cores])
        if folder is None:
            rate.value = train(setting)
        else:
            with unstall.record(folder, force=True):
                rate.value = train(setting)

    context = multiprocessing.get_context("fork")
    rate, process = context.Value("d"), context.Process(target=run)
    process.start()
    process.join()
    assert process.exitcode == 0
    return rate.value


def predict_by_rule_of_thumb(loader: unstall.Loader, before: Setting, after: Setting) -> float:
    fetch_seconds = sum(stage.seconds for stage in loader.stages) / loader.batches
    fetch_seconds *= 1 - loader.stages[0].share * (1 - after.top)
    step = loader.step_percentiles.p50 * after.step / before.step
    return 8 / (
        max(fetch_seconds / min(after.num_workers, after.cores), step) if after.num_workers else fetch_seconds + step
    )


def predict_and_measure(setting: Setting, change: dict, folder: str) -> tuple[float, object, float, float]:
    train_in_new_process(setting, folder)
    loader = unstall.load(folder).loaders[0]
    prediction = next(p for p in loader.what_if if change.items() <= p.change.items())
    after = apply_change(setting, change)
    return (
        loader.samples_per_second,
        prediction,
        train_in_new_process(after),
        predict_by_rule_of_thumb(loader, setting, after),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=1, help="how often to try each change; every try is an outcome")
    options = parser.parse_args()
    warnings.filterwarnings("ignore", "This DataLoader will create")
    rows, outcomes = [], {}
    pairs = [(kind, setting, c) for kind, group in PIPELINES.items() for setting, changes in group for c in changes]
    for kind, setting, change in pairs * options.repeats:
        with tempfile.TemporaryDirectory() as folder:
            before, prediction, measured, thumb = predict_and_measure(setting, change, folder)
        error, inside = prediction.samples_per_second / measured - 1, prediction.low <= measured <= prediction.high
        for key in (kind, "all"):
            outcomes.setdefault(key, []).append((abs(error), inside, abs(thumb / measured - 1)))
        interval = f"{prediction.samples_per_second:.0f} ({prediction.low:.0f} to {prediction.high:.0f})"
        name = f"{setting.kind}, {setting.num_workers} workers"
        rows.append(
            [
                name,
                str(change),
                f"{before:.0f}",
                interval,
                f"{measured:.0f}",
                f"{error:+.0%}",
                "yes" if inside else "NO",
            ]
        )
        progress("  ".join(rows[-1]))
    print_table(["pipeline", "change", "before", "predicted", "measured", "error", "inside"], rows)
    summary = []
    for kind, results in sorted(outcomes.items(), key=lambda item: item[0] == "all"):
        errors, inside, thumbs = zip(*results, strict=True)
        figures = (statistics.median(errors), max(errors), statistics.mean(inside), statistics.median(thumbs))
        summary.append([kind, str(len(results)), *(f"{figure:.0%}" for figure in figures)])
    print_table(["pipelines", "outcomes", "median error", "worst", "inside the interval", "rule of thumb"], summary)


if __name__ == "__main__":
    main()
