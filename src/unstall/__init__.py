"""Find out whether training waits for data, and which line of the input pipeline is to blame."""

# Every process of a profiled program imports this package as it starts, so the names are loaded on first use.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from unstall.api import Recording, load, record, stage, watch
    from unstall.model.errors import UnstallError
    from unstall.model.report import Loader, Report, Stage

__all__ = ["Loader", "Recording", "Report", "Stage", "UnstallError", "load", "record", "stage", "watch"]

_HOMES = {"Loader": "model.report", "Report": "model.report", "Stage": "model.report", "UnstallError": "model.errors"}


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        from importlib import import_module

        if name == "__version__":
            return import_module("unstall.model.version").VERSION
        if name not in __all__:
            raise AttributeError(f"module 'unstall' has no attribute {name!r}")
        globals()[name] = value = getattr(import_module(f"unstall.{_HOMES.get(name, 'api')}"), name)
        return value
