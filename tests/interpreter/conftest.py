import pytest


@pytest.fixture
def run_source(run_source):
    """A recording that has failed leaves the program alone too, so that must not be why a test passes."""

    def run(*arguments, **options):
        outcome = run_source(*arguments, **options)
        assert "unstall: warning" not in outcome.stderr
        return outcome

    return run
