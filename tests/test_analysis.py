import pytest
from pytest import approx
from support import stage_named
from synthetic import MS, TRAINS, Synthetic

import unstall
from unstall.runfile.codes import CallFlag, CallKind, TimeKind


@pytest.fixture
def run(tmp_path):
    return Synthetic(tmp_path)


def test_totals_warm_up_and_epochs(run):
    images = run.source(num_workers=2, prefetch_factor=2)
    run.epoch(images, [500] + [30] * 19, step=10, opening=100)
    run.now += 5000 * MS  # a checkpoint between the epochs
    run.epoch(images, [30] * 20, step=10)
    report = unstall.load(run.close())
    (loader,) = report.loaders
    assert (loader.batches, loader.samples, loader.epoch_count) == (40, 160, 2)
    assert (loader.wait_seconds, loader.seconds) == approx((1.77, 2.17))
    assert loader.first_batch_seconds == approx(0.6)
    assert (loader.warmup.batches, loader.warmup.wait_seconds) == (4, approx(0.69))
    assert (loader.steady.samples_per_second, loader.steady.batches_per_second) == approx((100, 25))
    assert [epoch.seconds for epoch in loader.epochs] == approx([1.37, 0.8])
    assert (report.verdict, report.wait_fraction, report.max_speedup) == ("input-bound", approx(0.75), approx(4))


def test_a_slow_start_alone_is_not_input_bound(run):
    run.epoch(run.source(), [9000] + [0.1] * 50, step=20)
    report = unstall.load(run.close())
    assert report.loaders[0].wait_fraction > 0.8
    assert report.verdict == "compute-bound"


def test_a_slow_start_of_every_epoch_is(run):
    source = run.source()
    for _ in range(5):
        run.epoch(source, [300] + [0.1] * 9, step=20)
    assert unstall.load(run.close()).verdict == "input-bound"


@pytest.mark.parametrize(
    ("workers", "wait", "step", "verdict"),
    [(2, 5, 30, "compute-bound"), (0, 5, 30, "input-bound"), (2, 9, 30, "input-bound"), (2, 3, 6, "input-bound")],
)
def test_the_ordinary_cost_of_taking_a_batch_from_a_worker(run, workers, wait, step, verdict):
    run.epoch(run.source(num_workers=workers), [wait] * 40, step=step)
    report = unstall.load(run.close())
    assert (report.verdict, report.loaders[0].verdict) == (verdict, verdict)


def test_percentiles(run):
    run.epoch(run.source(), [999, 999, *range(101)], step=5)
    loader = unstall.load(run.close()).loaders[0]
    waits = loader.wait_percentiles
    assert (waits.p50, waits.p90, waits.p99, waits.max) == approx((0.05, 0.09, 0.099, 0.1))
    assert loader.step_percentiles.p50 == approx(0.005)


def test_validation_inside_a_step_is_neither_step_nor_wait(run):
    validation, training = run.source("Val"), run.source("Train")

    def validate():
        run.epoch(validation, [50] * 30, step=50, flags=CallFlag.PROBED | CallFlag.NO_GRAD, ending=CallKind.RELEASED)

    validate()
    run.epoch(training, [10] * 20, step=10, flags=TRAINS, after={4: validate, 14: validate})
    report = unstall.load(run.close())
    train, val = report.loaders
    assert (train.name, train.role, val.role) == ("Train", "train", "eval")
    assert (train.seconds, train.wait_seconds, val.seconds) == approx((0.4, 0.2, 9))
    assert report.wait_fraction == approx(0.5)


def test_an_iterator_held_after_break_adds_one_step_only(run):
    run.epoch(run.source(), [10] * 10, step=10, ending=CallKind.RELEASED, after={9: lambda: setattr(run, "now", 9**15)})
    assert unstall.load(run.close()).loaders[0].seconds == approx(0.2)


def test_zipped_loaders_add_their_waits(run):
    first, second = run.source("A", shuffled=True), run.source("B", shuffled=False)
    for _ in range(40):
        run.call(first, 100, CallKind.BATCH, 7, samples=1)
        run.call(second, 101, CallKind.BATCH, 7, step=86, samples=1)
    report = unstall.load(run.close())
    assert [(loader.role, loader.verdict) for loader in report.loaders] == [("train", "compute-bound")] * 2
    assert (report.verdict, report.wait_fraction) == ("input-bound", approx(0.14, abs=0.005))


def test_the_rank_that_waits_most_decides(tmp_path):
    for rank, wait in ((1, 30), (0, 0)):
        run = Synthetic(tmp_path)
        run.epoch(run.source(rank=rank), [wait] * 20, step=40 - wait)
        run.close()
    report = unstall.load(tmp_path)
    assert [loader.rank for loader in report.loaders] == [0, 1]
    assert report.verdict == "input-bound"
    assert "rank 1" in report.reason


def test_too_few_batches(run):
    run.epoch(run.source(), [50] * 3, step=1)
    report = unstall.load(run.close())
    assert (report.verdict, report.max_speedup, report.loaders[0].samples) == ("inconclusive", None, 12)
    assert "at least 8 batches" in report.reason


def test_what_was_not_measured_is_none(run):
    run.epoch(run.source(), [5] * 10, step=1, samples=-1)
    report = unstall.load(run.close())
    assert (report.loaders[0].samples, report.loaders[0].samples_per_second) == (None, None)
    assert (report.memory.peak_bytes, report.cpu.seconds, report.io.read_bytes) == (None, None, None)
    assert any("count_fn" in note for note in report.notes)


def stages_after(run, weights):
    source = run.source()
    run.epoch(source, [100] * 10, step=1)
    for weight in weights:
        run.weigh(source, *weight)
    return unstall.load(run.close()).loaders[0]


def test_samples_split_the_metered_totals(run):
    decode, blur, read = (run.stack("Set.__getitem__", name) for name in ("decode", "Blur.__call__", "read"))
    totals = [(TimeKind.TOTAL_WALL, 1000), (TimeKind.TOTAL_CPU, 600)]
    loader = stages_after(
        run, [*totals, (TimeKind.CPU, 10, decode), (TimeKind.CPU, 50, blur), (TimeKind.BLOCKED, 300, read)]
    )
    assert [(stage.name, stage.share) for stage in loader.stages] == [
        ("Blur", approx(0.5)),
        ("read", approx(0.4)),
        ("decode", approx(0.1)),
    ]
    assert (loader.stages[0].function, loader.stages[0].location) == ("Blur.__call__", "train.py:7")
    assert (loader.stages[1].cpu_seconds, loader.stages[1].blocked_seconds) == (0, approx(0.4))


def test_a_trace_moves_samples_back_from_the_caller(run):
    caller, scale = run.stack("Set.__getitem__"), run.stack("Set.__getitem__", "scale")
    traced = [(TimeKind.TRACED_OWN, 1, caller), (TimeKind.TRACED_TAIL, 9, scale, caller)]
    loader = stages_after(
        run, [(TimeKind.TOTAL_WALL, 1000), (TimeKind.TOTAL_CPU, 1000), (TimeKind.CPU, 80, caller), *traced]
    )
    assert stage_named(loader, "scale").share == approx(0.9)


def test_a_helper_of_several_stages_is_not_the_stage(run):
    weights = [(TimeKind.CPU, ms, run.stack("Set.__getitem__", name, "spin")) for name, ms in (("a", 3), ("b", 1))]
    loader = stages_after(run, [(TimeKind.TOTAL_WALL, 1000), (TimeKind.TOTAL_CPU, 1000), *weights])
    assert [(stage.name, stage.detail) for stage in loader.stages] == [("a", "spin"), ("b", "spin")]


def test_one_stall_within_a_trace_does_not_set_the_shares(tmp_path):
    run = Synthetic(tmp_path)
    source = run.source()
    run.epoch(source, [100] * 10, step=1)
    sleeps, holds_gil = run.stack("sleeps"), run.stack("holds_gil")
    run.weigh(source, TimeKind.TOTAL_WALL, 1000)
    run.weigh(source, TimeKind.BLOCKED, 400, sleeps)
    for slept in (400, *[4] * 19):
        run.weigh(source, TimeKind.TRACED_BLOCKED, slept, sleeps)
        run.weigh(source, TimeKind.TRACED_BLOCKED, 6, holds_gil)
    shares = {stage.name: stage.share for stage in unstall.load(run.close()).loaders[0].stages}
    assert shares == approx({"sleeps": 0.4, "holds_gil": 0.6}, abs=0.03)
