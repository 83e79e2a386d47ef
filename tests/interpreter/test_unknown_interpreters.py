"""Where stacks cannot be sampled safely, there are waits and a verdict, and no stage is blamed."""

import pytest

from unstall.capture.inspection import versions

PRETENDS = """
import sys, time, unstall
import unstall.capture.sources.watched  # modules choose their code by the true version
unstall.watch
{pretence}
touched = set()
sys.addaudithook(lambda event, _: touched.add(event))

def read():
    time.sleep({seconds})
    return [sum(range(50_000))]

for _ in unstall.watch(read() for _ in range(30)):
    pass
print(sorted(touched & {{"sys._current_frames", "sys.setprofile", "sys.settrace", "sys.monitoring.register_callback"}}))
"""


@pytest.mark.parametrize(
    ("pretence", "name"),
    [("sys.implementation.name = 'other'", "other 3."), ("sys.abiflags = 't'", "free-threaded CPython")],
)
def test_internals_are_left_alone(record, pretence, name):
    recorded = record(PRETENDS.format(pretence=pretence, seconds=0.003))
    assert (recorded.stdout, recorded.batches, recorded.stream.stacks) == ("[]\n", 30, {})
    assert [name in note for note in recorded.stream.notes] == [True]


def test_the_report_has_a_verdict_and_blames_no_stage(run_source):
    outcome = run_source(PRETENDS.format(pretence="sys.version_info = (3, 99, 0)", seconds=0.02))
    report, loader = outcome.report, outcome.loader
    assert (outcome.stdout, loader.batches, loader.verdict) == ("[]\n", 30, "input-bound")
    assert [stage.name for stage in loader.stages] == ["not sampled"]
    assert not any(finding.function for finding in report.findings)
    assert any("CPython 3.99" in note for note in report.notes)


def test_many_threads_at_once_are_counted_exactly(record):
    recorded = record("""
        import unstall
        from concurrent.futures import ThreadPoolExecutor

        def descend(depth):
            return descend(depth - 1) if depth else [0, 0]

        def train(number):
            for _ in range(10):
                batches = (pool.submit(descend, 30).result() if n % 50 == 0 else descend(30) for n in range(1000))
                for _ in unstall.watch(batches, name=f"loader{number}"):
                    pass

        with ThreadPoolExecutor(2) as pool, ThreadPoolExecutor(4) as trainers:
            list(trainers.map(train, range(4)))
    """)
    assert (recorded.stream.end.error, recorded.batches) == (None, 40_000)
    assert any("no stages" in note for note in recorded.stream.notes) != versions.is_known_interpreter()
