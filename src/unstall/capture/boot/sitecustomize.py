"""Load unstall into a Python process by its path, so that it need not be installed there.

`unstall run` puts this folder on PYTHONPATH, and Python imports this file as it starts. A spawned loader
worker runs it too, with WORKER set, in case its environment does not lead here. Any version of
Python may read this file, so it keeps to syntax that all of them know.
"""

import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))


def _load_package():  # type: () -> None
    if "unstall" in sys.modules:
        return
    import importlib.util

    path = os.path.join(os.path.dirname(os.path.dirname(_HERE)), "__init__.py")
    spec = importlib.util.spec_from_file_location("unstall", path)
    assert spec is not None and spec.loader is not None
    sys.modules["unstall"] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)


def _join_run():  # type: () -> None
    if sys.version_info < (3, 10):
        return
    try:
        _load_package()
        from unstall.capture import attach

        if "WORKER" in globals():
            attach.join_as_spawned_worker(globals()["WORKER"])
        else:
            attach.join_from_environment()
    except Exception as error:  # noqa: BLE001 - whatever went wrong, the program must still start
        if sys.stderr is not None:
            sys.stderr.write("unstall: warning: cannot record this process (%r). It runs on.\n" % (error,))


def _import_shadowed_sitecustomize():  # type: () -> None
    """Import the sitecustomize that Python would have found without this one."""
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
    this_module = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if getattr(error, "name", "sitecustomize") != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", this_module)


_join_run()
if __name__ == "sitecustomize":
    _import_shadowed_sitecustomize()
