"""A program cannot tell that its library's pipeline is profiled."""

from pathlib import Path

import pytest
from both_ways import assert_same

LIBRARIES = ("grain", "datasets", "webdataset", "accelerate", "torchvision", "anndata", "torchdata")


@pytest.mark.timeout(900)  # it imports seven libraries, three times over
def test_each_adapter(tmp_path):
    report = assert_same(tmp_path, Path(__file__).parent / "programs" / "differential.py", *LIBRARIES).report
    assert len([loader for loader in report.loaders if loader.batches]) >= 12
