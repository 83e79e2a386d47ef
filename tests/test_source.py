"""`--source`: a plain function as the loader."""

import pytest
from noise import despite_noise
from support import profile, write

DATA = """
import time

def get_batch(split="train"):
    time.sleep(0.01)
    return {"ids": [1, 2, 3]}

class Shards:
    def next_batch(self):
        return get_batch()

    @staticmethod
    def fixed():
        return get_batch()

    def __iter__(self):
        return (get_batch() for _ in range(20))

def stream():
    for _ in range(20):
        yield get_batch()
"""


@pytest.mark.parametrize("in_script", [True, False], ids=["script", "module"])
@pytest.mark.parametrize(
    ("source", "loop"),
    [
        ("get_batch", "[get_batch() for _ in range(20)]"),
        ("Shards.next_batch", "[Shards().next_batch() for _ in range(20)]"),
        ("Shards.fixed", "[Shards.fixed() for _ in range(20)]"),
        ("Shards.__iter__", "list(Shards())"),
        ("stream", "list(stream())"),
    ],
)
def test_kinds_of_function(tmp_path, run_source, in_script, source, loop):
    write(tmp_path / "data.py", DATA)
    outcome = run_source((DATA if in_script else "from data import *\n") + loop, options=["--source", source])
    (loader,) = outcome.report.loaders
    assert (loader.name, loader.batches, loader.samples, loader.verdict) == (source, 20, 60, "input-bound")
    assert loader.stages[0].location == ("train.py:4" if in_script else "data.py:4")


@pytest.mark.parametrize("source", ["pack.data.get_batch", "pack.data:get_batch", "pack/data.py:get_batch"])
def test_qualified_names(tmp_path, source):
    write(tmp_path / "pack" / "data.py", DATA)
    write(tmp_path / "pack" / "train.py", "from . import data\ndef get_batch(): pass\nget_batch(), data.get_batch()")
    assert profile(tmp_path / "run", "--source", source, "-m", "pack.train", cwd=tmp_path).loader.samples == 3


@despite_noise
def test_one_function_for_training_and_validation(run_source):
    loop = """
for step in range(20):
    if step % 10 == 5:
        for _ in range(4):
            get_batch("val")
            time.sleep(0.1)
    get_batch("train")
"""
    train, validation = run_source(DATA + loop, options=["--source", "get_batch"]).report.loaders
    assert [(x.role, x.batches, x.epoch_count) for x in (train, validation)] == [("train", 20, 1), ("eval", 8, 2)]
    assert train.wait_fraction > 0.9


def test_a_function_that_is_never_called(run_source):
    report = run_source(DATA, options=["--source", "get_bacth"]).report
    assert report.verdict == "inconclusive" and "get_bacth was not called" in report.reason


def test_a_function_that_is_defined_again(run_source):
    program = """
        import gc
        gc.disable()  # the first one must go as soon as it is replaced

        def get_batch():
            return [1] * 2

        get_batch()

        def get_batch():
            return [1] * 4

        for _ in range(20):
            get_batch()
    """
    loaders = run_source(program, options=("--source", "get_batch")).report.loaders
    assert sorted(loader.samples for loader in loaders) == [2, 80]


def test_no_name_is_held_that_the_script_may_not_bind(run_source):
    program = """
        import json

        def get_batch():
            return [1] * 4

        def chosen():
            return globals().get("augment", "plain")

        if not json:
            def zip(*rows):
                yield

            def augment(row):
                yield

        def walk(depth):
            if depth:
                yield from walk(depth - 1)

        print(json.dumps([list(zip(get_batch(), "a")), chosen(), list(walk(800))]))
    """
    assert run_source(program, options=("--source", "get_batch")).printed == [[[1, "a"]], "plain", []]
