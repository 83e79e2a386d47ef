"""The memory figures and advice of a trial, from built readings and from one real function."""

from types import SimpleNamespace

import numpy as np
import pytest

import unstall
from unstall.benchmarking.memory import TrialMemory, advise_on_memory
from unstall.benchmarking.trials.batches import measure_batch
from unstall.runfile.trial import NarrowerDtype, Trial, TrialLimits, TrialPhase

MB = 1 << 20
BASELINE = 500 * MB
COLUMNS = [(name, np.int64) for name in ("time", "memory", "peak", "processes", "read", "storage_read")]


def build_trial(levels, spikes=(), processes=1, **fields):
    """Return a trial and its memory, with a reading at each time 0, 1, 2... in MB above the baseline.

    The factory runs from time 0 to 1, and then there is one batch before each reading.
    """
    readings = np.zeros(len(levels), COLUMNS)
    readings["time"], readings["processes"] = np.arange(len(levels)), processes
    readings["peak"] = readings["memory"] = BASELINE + np.array(levels) * MB
    for time, size in dict(spikes).items():
        readings["peak"][time] += size * MB
    end = len(levels) - 1
    phases = {"loader": TrialPhase(0, 1, 0.5), "epochs": (TrialPhase(1, end, 1),), "settled": end}
    trial = Trial(name="a", repeat=1, factory="a", settings={}, limits=TrialLimits(), **phases, **fields)
    return trial, TrialMemory(readings, trial)


def advise(levels, workers=None, ahead=0, last_samples=8, **options):
    trial, memory = build_trial(levels, **options)
    batch_ends = np.arange(2, len(levels))
    profile = SimpleNamespace(
        batch_times=SimpleNamespace(samples=np.array([8] * (len(batch_ends) - 1) + [last_samples])),
        source=SimpleNamespace(num_workers=workers, batches_ahead=ahead),
        loader=SimpleNamespace(batches=len(batch_ends)),
        recording=SimpleNamespace(call_times=lambda kind: (batch_ends, batch_ends)),
    )
    return advise_on_memory(trial, profile, memory)


def saved_megabytes(advice):
    return [(saving.kind, saving.saved_bytes / MB) for saving in advice.savings]


def test_figures_are_counted_from_the_baseline():
    trial, memory = build_trial([0, 10, 20, 20, 5], spikes={1: 30, 3: 2})
    cost = memory.factory_cost(trial.loader)
    assert (cost.seconds, cost.peak_memory_bytes, cost.kept_memory_bytes) == (0.5, 40 * MB, 10 * MB)
    assert (memory.peak(1, 4), memory.average(2, 3), memory.increase(2, 4)) == (22 * MB, 20 * MB, 0)
    assert memory.factory_cost(TrialPhase(2, 3, 1)).peak_memory_bytes == 2 * MB


@pytest.mark.parametrize(
    ("cached", "from_storage", "state"),
    [
        (0.95, 100, "warm"),
        (0.5, 0, "mixed"),
        (0.05, 0, "cold"),
        (None, 0, "warm"),
        (None, 25, "mixed"),
        (None, 50, "cold"),
        (None, -1, None),
    ],
)
def test_the_cache_state_comes_from_the_page_cache_or_else_from_the_reads(cached, from_storage, state):
    readings = np.array([(0, 1, 1, 1, 0, 0), (1, 1, 1, 1, 100 * MB, from_storage * MB)], COLUMNS)
    phase = TrialPhase(0, 1, 1, cached)
    assert TrialMemory(readings, build_trial([0, 0])[0]).cache_state(phase, phase) == state


@pytest.mark.parametrize(
    ("levels", "options", "savings"),
    [
        ([0] + [10] * 13, {}, []),
        ([0, 0, *range(5, 65, 5)], {}, [("growth", 60)]),
        ([0, 0, *range(5, 65, 5)], {"length": 100}, [("growth", 500)]),
        ([0, 0, *range(5, 65, 5)], {"length": 10**6}, [("growth", 5 * 12 * 30)]),
        ([0, 0] + [16] * 12, {}, []),
        ([0, 0] + [64] * 12, {}, [("retained", 64)]),
        ([0, 0, 10, 20, 30, 40, 50] + [60] * 7, {}, [("retained", 60)]),
        ([0] * 14, {"spikes": {5: 7}}, []),
        ([0] * 14, {"spikes": {5: 50}, "batch_bytes": 10 * MB}, [("peak", 40)]),
        ([0] * 14, {"spikes": {1: 90, 5: 20}}, [("peak", 70), ("peak", 20)]),
        ([0] * 5 + [20] + [0] * 8, {"spikes": {5: 30}, "processes": 3, "workers": 2, "ahead": 2}, [("peak", 30)]),
    ],
)
def test_savings(levels, options, savings):
    assert saved_megabytes(advise(levels, **options)) == savings


def test_what_the_workers_hold_is_scaled_up_from_a_short_last_batch():
    wide = NarrowerDtype("batch[0]", "float64", "float32", 2 * MB, lossless=False)
    advice = advise([0] * 14, workers=2, ahead=8, last_samples=4, batch_bytes=4 * MB, narrowings=(wide,))
    assert (advice.batch_bytes, advice.prefetched_bytes) == (8 * MB, 64 * MB)
    assert saved_megabytes(advice) == [("prefetch", 48), ("dtype", 36)]
    assert "To save 38 MB: batch[0] is float64, and rounded to 7 digits" in unstall.render(advice)


def test_a_function_with_a_temporary_and_a_wide_result():
    def normalise(batch):
        scratch = np.ones(100 * MB, np.uint8)
        return {"image": batch / 3.0 + scratch[0]}

    advice = unstall.memory_advice(normalise, np.random.default_rng(0).integers(0, 255, (16, MB // 16), np.uint8))
    assert advice.peak_bytes >= 95 * MB and advice.batch_bytes == 8 * MB
    assert [saving.kind for saving in advice.savings] == ["peak", "dtype"] and advice.savings[1].saved_bytes == 4 * MB
    assert advice.savings[1].message.startswith("result['image'] is float64")


@pytest.mark.slow
def test_a_function_that_leaks():
    kept = []

    def leak(batch):
        kept.append(np.ones(5 * MB, np.uint8))
        return batch

    advice = unstall.memory_advice(leak, [1, 2])
    assert advice.growth_bytes_per_batch >= 2 * MB and advice.savings[0].kind == "growth"


@pytest.mark.parametrize(
    ("values", "narrower"),
    [
        (np.arange(256, dtype=np.float32), "uint8"),
        (np.arange(256, dtype=np.float32) / 255, "uint8"),
        (np.arange(50_000), "int32"),
        (np.arange(-5, 1000), "int16"),
        (np.zeros(8), "float32"),
        (np.zeros(8, np.int64), "int32"),
        (np.array([np.nan, 1.5]), "float32"),
        (np.array([1e300, 1.5]), None),
        (np.array([0, 2**40]), None),
        (np.linspace(0, 1, 7, dtype=np.float32) ** 2, None),
    ],
)
def test_the_narrowest_type(values, narrower):
    size = measure_batch({"x": values})
    assert size.total_bytes == values.nbytes
    assert [array.narrower for array in size.narrower_dtypes] == ([narrower] if narrower else [])
