"""Build results with known figures, so that the statistics are tested without running anything."""

import itertools

from unstall.runfile.results import BUILT_IN_METRICS, MeasuredResult, ProcessFigures, StageCost

MACHINE = {"host": "a", "cpu": "one", "cores": 2}
STEADY_RATES = [100, 101, 99, 100.5, 99.5]
_session_numbers = itertools.count()


def build_result(name, rates, speeds=None, first_batch=0.1, memory=1e9, blur=1.0, figures=(), **fields):
    """Return a benchmark result with one round for each rate, which is that on a core of speed 1.

    The loader has two equal stages, and `blur` scales the cost of one. `figures` overrides fields of each round.
    """
    observations = tuple(
        ProcessFigures(
            values={
                "steady_samples_per_second": rate * speed * 2 / (1 + blur),
                "first_batch_seconds": first_batch * (1 + number % 2 / 100),
                "peak_memory_bytes": (memory[number] if isinstance(memory, list) else memory) + number,
            },
            repeat=number,
            stage_costs={
                "read": StageCost(0.5 / rate / speed),
                "blur": StageCost(0.5 * blur / rate / speed, "blur", "data.py:7"),
            },
            **{"cpu_share": 1, "core_speed": speed, **dict(figures)},
        )
        for number, (rate, speed) in enumerate(zip(rates, speeds or itertools.repeat(1), strict=False))
    )
    fields = {"session_id": f"s{next(_session_numbers)}", "kind": "benchmark", "machine": MACHINE, **fields}
    return MeasuredResult(name=name, observations=observations, metrics=BUILT_IN_METRICS, **fields)
