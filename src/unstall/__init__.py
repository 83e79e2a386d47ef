"""Find out whether training waits for data, and which line of the input pipeline is to blame."""

# Every process of a profiled program imports this package as it starts, so the names are loaded on first use.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from unstall.analysis.result import Loader, Report, Stage
    from unstall.api.benchmarks import bench, memory_advice, tune
    from unstall.api.comparisons import History, check, compare
    from unstall.api.following import follow
    from unstall.api.gpu import gpu_memory
    from unstall.api.rendering import render
    from unstall.api.runs import Recording, load, record, stage, watch
    from unstall.api.throughput import Throughput, measure_flops
    from unstall.common.errors import UnstallError
    from unstall.live.status import Alert
    from unstall.runfile.results import Metric
    from unstall.throughput.peaks import peak_flops

__all__ = [
    "Alert",
    "History",
    "Loader",
    "Metric",
    "Recording",
    "Report",
    "Stage",
    "Throughput",
    "UnstallError",
    "bench",
    "check",
    "compare",
    "follow",
    "gpu_memory",
    "load",
    "measure_flops",
    "memory_advice",
    "peak_flops",
    "record",
    "render",
    "stage",
    "tune",
    "watch",
]

_HOMES = {
    **dict.fromkeys(("bench", "memory_advice", "tune"), "api.benchmarks"),
    **dict.fromkeys(("History", "check", "compare"), "api.comparisons"),
    "Alert": "live.status",
    "follow": "api.following",
    "gpu_memory": "api.gpu",
    "Throughput": "api.throughput",
    "measure_flops": "api.throughput",
    "peak_flops": "throughput.peaks",
    **dict.fromkeys(("Loader", "Report", "Stage"), "analysis.result"),
    "render": "api.rendering",
    "Metric": "runfile.results",
    "UnstallError": "common.errors",
}


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        from importlib import import_module

        if name == "__version__":
            return import_module("unstall.common.version").VERSION
        if name not in __all__:
            raise AttributeError(f"module 'unstall' has no attribute {name!r}")
        globals()[name] = value = getattr(import_module(f"unstall.{_HOMES.get(name, 'api.runs')}"), name)
        return value
