import functools

import pytest
from recorder_support import record_program


@pytest.fixture
def record(tmp_path):
    """A function that records a program, given as its source, in a fresh interpreter."""
    return functools.partial(record_program, tmp_path)
