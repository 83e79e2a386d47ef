"""Results with planted figures, so that the statistics are tested without running anything."""

import itertools

from unstall.runfile.results import BUILT_IN_METRICS, MeasuredResult, ProcessFigures, StageCost

MACHINE = {"host": "a", "cpu": "one", "cores": 2}
_sittings = itertools.count()


def result(name, rates, speeds=None, first=0.1, memory=1e9, blur=1.0, **fields):
    """A rate is that of a core of speed 1. `blur` scales one of its two equal stages."""
    observations = tuple(
        ProcessFigures(
            values={
                "steady_samples_per_second": rate * speed * 2 / (1 + blur),
                "first_batch_seconds": first * (1 + number % 2 / 100),
                "peak_memory_bytes": memory + number,
            },
            repeat=number,
            costs={
                "read": StageCost(0.5 / rate / speed),
                "blur": StageCost(0.5 * blur / rate / speed, "blur", "data.py:7"),
            },
            cpu_share=1,
            core_speed=speed,
        )
        for number, (rate, speed) in enumerate(zip(rates, speeds or itertools.repeat(1), strict=False))
    )
    fields = {"sitting": f"s{next(_sittings)}", "kind": "benchmark", "machine": MACHINE, **fields}
    return MeasuredResult(name=name, observations=observations, metrics=BUILT_IN_METRICS, **fields)
