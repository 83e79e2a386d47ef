"""`--source`: a plain function as the loader."""

import functools
from collections import Counter

import pytest
from recorder_support import calls_of_kind, durations_ms, record_program
from support import profile, write

from unstall.capture.sources.function_calls import time_function
from unstall.runfile.codes import CallKind

DATA = """
def get_batch():
    return {"ids": [1, 2, 3]}

class Shards:
    def next_batch(self):
        return [0] * 4

    @staticmethod
    def fixed():
        return [0] * 5

    def __iter__(self):
        return ([0] * 6 for _ in range(2))

def stream():
    for _ in range(2):
        yield [0] * 7
"""


def samples_by_source(stream):
    samples = Counter()
    for row in calls_of_kind(stream):
        samples[stream.sources[row["source"]].name] += int(row["samples"])
    return dict(samples)


def source(function, subclass=None):
    time_function(function, function.__name__, subclass, lambda: None)
    return function


@pytest.mark.parametrize("file", ["train.py", "data.py"])
def test_each_kind_of_function_is_found_in_the_script_and_in_a_module(tmp_path, file):
    write(tmp_path / "data.py", DATA)
    expected = {"get_batch": 3, "Shards.next_batch": 4, "Shards.fixed": 5, "Shards.__iter__": 12, "stream": 14}
    loop = "get_batch(), Shards().next_batch(), Shards.fixed(), list(Shards()), list(stream())"
    program = (DATA if file == "train.py" else "from data import *\n") + loop
    stream = record_program(tmp_path, program, sources=expected).stream
    assert samples_by_source(stream) == expected
    assert [source.location for source in stream.sources.values()] == [f"{file}:{line}" for line in (1, 5, 8, 12, 15)]


def test_a_name_with_a_module_or_a_file_selects_only_that_function(tmp_path):
    functions = "def a(): return [0]\ndef b(): return [0] * 2\ndef c(): return [0] * 3\n"
    write(tmp_path / "pack" / "data.py", functions)
    calls = "a(), b(), c(), data.a(), data.b(), data.c(), colorsys.hls_to_rgb(0, 0, 0), colorsys.hsv_to_rgb(0, 0, 0)"
    write(tmp_path / "pack" / "train.py", f"import colorsys\nfrom . import data\n{functions}{calls}")
    expected = {"pack.data.a": 1, "pack.data:b": 2, "pack/data.py:c": 3, "colorsys.hls_to_rgb": 3}
    recorded = record_program(tmp_path, "", "-m", "pack.train", sources=[*expected, "hsv_to_rgb"])
    assert samples_by_source(recorded.stream) == expected


def test_a_function_that_is_defined_again(tmp_path):
    program = """
        import gc
        gc.disable()  # the first one must go as soon as it is replaced

        def get_batch():
            return [1] * 2

        get_batch()

        def get_batch():
            return [1] * 4

        get_batch()
    """
    assert calls_of_kind(record_program(tmp_path, program, sources=["get_batch"]).stream)["samples"].tolist() == [2, 4]


def test_no_name_is_held_that_the_script_may_not_bind(tmp_path):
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
    assert record_program(tmp_path, program, sources=["get_batch"]).stdout == '[[[1, "a"]], "plain", []]\n'


def test_the_report_names_the_slow_function_and_the_one_that_was_never_called(tmp_path):
    write(tmp_path / "train.py", "import time\ndef get_batch():\n  time.sleep(0.01)\n[get_batch() for _ in range(30)]")
    options = ["--source", "get_batch", "train.py"]
    (loader,) = profile(tmp_path / "run", *options, cwd=tmp_path).report.loaders
    assert (loader.name, loader.batches, loader.stages[0].location) == ("get_batch", 30, "train.py:3")
    report = profile(tmp_path / "typo", "--source", "get_bacth", "-m", "this", cwd=tmp_path).report
    assert report.verdict == "inconclusive" and "get_bacth was not called" in report.reason


def test_one_function_for_training_and_validation_is_two_loaders(clock, finish):
    @source
    def get_batch(split, fallback="val"):
        clock.work(2 if split == "train" else 3)
        return [0]

    for split in ("train", "val", "val", "train", "train", "test", "train"):
        get_batch(split=split)
    stream = finish()
    batches = calls_of_kind(stream)
    roles = [stream.sources[source_id].role for source_id in batches["source"].tolist()]
    assert roles == [None, "eval", "eval", None, None, "eval", None]
    assert durations_ms(stream) == [2, 3, 3, 2, 2, 3, 2]
    epochs = batches["epoch"].tolist()
    assert [epochs.index(epoch) for epoch in epochs] == [0, 1, 1, 0, 0, 5, 0]
    assert len(calls_of_kind(stream, CallKind.RELEASED)) == 2


def test_an_inherited_method_is_timed_only_for_the_named_class(finish):
    class Base:
        def read(self, size):
            return [0] * size

    class Train(Base):
        pass

    for _ in range(2):
        source(Base.read, Train)
    Base().read(1), Train().read(2)
    stream = finish()
    assert (samples_by_source(stream), len(stream.sources)) == ({"read": 2}, 1)


def test_a_decorator_that_makes_one_batch_of_a_generators_elements(finish):
    def as_list(function):
        return functools.wraps(function)(lambda: list(function()))

    @source
    @as_list
    def get_batch():
        yield from range(3)

    assert [get_batch() for _ in range(3)] == [[0, 1, 2]] * 3
    assert calls_of_kind(finish())["samples"].tolist() == [3, 3]


def test_an_iterator_that_is_written_in_python_stays_the_programs_own(clock, finish):
    class Countdown:
        def __iter__(self):
            self.left = 2
            return self

        def __next__(self):
            if not self.left:
                raise StopIteration
            self.left -= 1
            return clock.work(3) or [0]

    source(Countdown.__iter__)
    countdown = Countdown()
    assert iter(countdown) is countdown and list(countdown) == list(countdown) == [[0], [0]]
    assert durations_ms(finish()) == [3] * 4
