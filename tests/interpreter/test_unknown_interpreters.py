"""Where stacks cannot be sampled safely, there are waits and a verdict, and no stage is blamed."""

import pytest

from unstall.capture import versions

READS_AND_DECODES = """
def decode():
    return [sum(range(50_000))]

def read():
    time.sleep(0.01)
    return decode()

for _ in unstall.watch(read() for _ in range(60)):
    time.sleep(0.001)
"""


@pytest.mark.parametrize(
    ("pretence", "name"),
    [
        ("sys.version_info = (3, 99, 0)", "CPython 3.99"),
        ("sys.implementation.name = 'other'", "other 3."),
        ("sys.abiflags = 't'", "free-threaded CPython"),
    ],
)
def test_internals_are_left_alone(run_source, pretence, name):
    outcome = run_source(f"""
import sys, time, unstall
import unstall.capture.recorder.epoch  # modules choose their code by the true version
unstall.watch
{pretence}
touched = set()
sys.addaudithook(lambda event, _: touched.add(event))
{READS_AND_DECODES}
print(sorted(touched & {{"sys._current_frames", "sys.setprofile", "sys.settrace", "sys.monitoring.register_callback"}}))
""")
    report, loader = outcome.report, outcome.loader
    assert (outcome.stdout, loader.batches, loader.verdict) == ("[]\n", 60, "input-bound")
    assert [stage.name for stage in loader.stages] == ["not sampled"]
    assert not any(finding.function for finding in report.findings)
    assert any(name in note for note in report.notes)


def test_many_threads_at_once_are_counted_exactly(run_source):
    outcome = run_source("""
        import unstall
        from concurrent.futures import ThreadPoolExecutor

        def descend(depth):
            return descend(depth - 1) if depth else [0, 0]

        def train(number):
            for _ in range(20):
                batches = (pool.submit(descend, 30).result() if n % 50 == 0 else descend(30) for n in range(1000))
                for _ in unstall.watch(batches, name=f"loader{number}"):
                    pass

        with ThreadPoolExecutor(2) as pool, ThreadPoolExecutor(4) as trainers:
            list(trainers.map(train, range(4)))
    """)
    report = outcome.report
    assert report.complete and "warning" not in outcome.stderr
    assert sum(loader.batches for loader in report.loaders) == 80_000
    assert any("no stages" in note for note in report.notes) != versions.is_known_interpreter()
