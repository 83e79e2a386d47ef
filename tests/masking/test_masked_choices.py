"""Results are never chosen, grouped or matched in silence by a value that is masked."""

import pytest

import unstall
from unstall.common.errors import UsageError


def make(key):
    return [[1]] * 4


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    folder = tmp_path_factory.mktemp("masked") / "sweep"
    unstall.bench(f"{__file__}:make", sweep={"key": ["image", "text"]}, repeat=1, folder=folder)
    return folder


@pytest.mark.parametrize(
    "choose",
    [
        lambda sweep: unstall.compare(sweep, tags={"key": "text"}),
        lambda sweep: unstall.compare(sweep, by="key"),
        lambda sweep: unstall.compare(f"{sweep}:make key=text"),
        lambda sweep: unstall.check(sweep, "key=text"),
        lambda sweep: unstall.check(sweep, sweep, tags={"key": "text"}),
    ],
)
def test_a_masked_value_chooses_nothing(sweep, choose):
    with pytest.raises(UsageError, match="its value is masked") as raised:
        choose(sweep)
    assert "text" not in str(raised.value)


def test_the_numbered_name_chooses_one(sweep):
    comparison = unstall.compare(f"{sweep}:make key=*** #2")
    assert [entry.name for entry in comparison.rankings[0].entries] == ["make key=*** #2"] and not comparison.notes


def test_results_that_may_differ_have_a_note(sweep, tmp_path):
    history = unstall.History(tmp_path / "history")
    history.add(sweep)
    for result in (unstall.compare(sweep), unstall.check(sweep, "make key=***"), history.trends()):
        assert "may differ in key" in " ".join(result.notes)
