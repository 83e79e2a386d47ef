import itertools

import pytest
from built_loaders import BuiltRun


@pytest.fixture
def new_run(tmp_path):
    """Return a function that starts a built run in a folder of its own."""
    numbers = itertools.count()
    return lambda **machine: BuiltRun(tmp_path / f"run{next(numbers)}", **machine)


@pytest.fixture
def findings(new_run):
    """Return a function that gives the findings on one built loader, by code and in the report's order."""

    def diagnose(loader, host=None, **machine):
        report = new_run(**machine).add_loader(loader).add_host(**host or {}).report()
        return {finding.code: finding for finding in report.findings}

    return diagnose
