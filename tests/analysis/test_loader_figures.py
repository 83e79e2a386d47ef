"""The figures and the profile of one loader."""

from dataclasses import astuple

import pytest
from built_runs import MS, BuiltRun, frame, one_trainer
from pytest import approx

from unstall.analysis.loaders import figures
from unstall.analysis.loaders.instant_events import count_gil_rivals, find_slow_batches, gc_pauses_in_epochs
from unstall.runfile.codes import CallFlag, CallKind, DeviceMetric, TimeKind
from unstall.runfile.events import BatchStructure, GilCounts, GpuCard, WorkerLaunch, WorkerSetup


def test_totals_warm_up_and_epochs():
    run, trainer = one_trainer()
    images = trainer.source(num_workers=2, prefetch_factor=2)
    trainer.epoch(images, [500] + [30] * 19, 10, opening=100)
    trainer.epoch(images, [30] * 20, 10)
    loader = run.loader()
    assert (loader.batches, loader.samples, loader.epoch_count) == (40, 160, 2)
    assert (loader.wait_seconds, loader.seconds, loader.first_batch_seconds) == approx((1.77, 2.17, 0.6))
    assert (loader.warmup.batches, loader.warmup.wait_seconds) == approx((4, 0.69))
    assert astuple(loader.steady) == approx((36, 144, 1.44, 1.08, 0.75, None, 100, 25))
    assert [epoch.seconds for epoch in loader.epochs] == approx([1.37, 0.8])
    assert loader.max_speedup == approx(4)


@pytest.mark.parametrize(
    ("workers", "batches", "asked", "warmup"),
    [
        (0, 40, None, 2),
        (3, 40, None, 6),
        (8, 40, None, 10),
        (0, 3, None, 1),
        (8, 40, 30, 30),
        (0, 5, 9, 5),
        (2, 9, 0, 0),
    ],
)
def test_the_warm_up_lasts_until_the_queue_has_turned_over(workers, batches, asked, warmup):
    run, trainer = one_trainer()
    trainer.epoch(trainer.source(num_workers=workers), [1] * batches, 1)
    loader = run.loader(warmup_batches=asked)
    assert [span.batches if span else 0 for span in (loader.warmup, loader.steady)] == [warmup, batches - warmup]


def test_a_restarted_job_warms_up_again():
    run = BuiltRun()
    for started in (0, 9000):
        run.monitor(started=started)
        trainer = run.trainer(started=started + 1)
        trainer.epoch(trainer.source(), [900, 900] + [10] * 18, 30, lost=[900, 900] + [5] * 18)
    loader = run.loader()
    assert (loader.steady.batches, loader.steady.wait_fraction, loader.device.lost_seconds) == approx((36, 0.25, 0.18))


def test_percentiles_are_of_the_steady_state():
    run, trainer = one_trainer()
    trainer.epoch(trainer.source(), [999, 999, *range(101)], 5)
    loader = run.loader()
    assert astuple(loader.wait_percentiles) == approx((0.05, 0.09, 0.099, 0.1))
    assert astuple(loader.step_percentiles) == approx([0.005] * 4)


def test_what_was_not_measured_is_none():
    run, trainer = one_trainer()
    trainer.epoch(trainer.source(), [5] * 10, 1, samples=-1)
    report = run.report()
    [loader] = report.loaders
    assert {loader.samples, loader.samples_per_second, loader.freeing_seconds, loader.worker_times, loader.device} == {
        None
    }
    assert {report.memory.peak_bytes, report.cpu.seconds, report.io.read_bytes, report.seconds} == {None}


@pytest.mark.parametrize(
    ("settings", "columns", "words"),
    [
        ({}, {"samples": -1}, "could not be counted. Give unstall.watch(loader, count_fn"),
        ({}, {"flags": CallFlag.GUESSED}, "allow more than one count"),
        ({"num_workers": 2}, {}, "The workers of Images were not recorded"),
        ({}, {}, None),
    ],
)
def test_a_note_says_what_limits_the_figures(settings, columns, words):
    run, trainer = one_trainer()
    trainer.epoch(trainer.source(**settings), [5] * 10, 1, **columns)
    notes = [note for note in run.report().notes if "Images" in note]
    assert [words in note for note in notes] == ([True] if words else [])


def test_only_the_first_epochs_are_listed(monkeypatch):
    monkeypatch.setattr(figures, "MAX_LISTED_EPOCHS", 2)
    run, trainer = one_trainer()
    source = trainer.source()
    for batches in (9, 10, 11):
        trainer.epoch(source, [5] * batches, 5)
    report = run.report()
    assert [epoch.batches for epoch in report.loaders[0].epochs] == [9, 10]
    assert "Of the 3 epochs of Images, the first 2 are listed." in report.notes


def test_worker_times_are_means_over_all_workers():
    run, trainer = one_trainer()
    trainer.epoch(trainer.source(num_workers=2), [5] * 4, 1, receive=1500)
    for number, fetch in enumerate((10, 30)):
        run.worker(trainer, number).work(fetch, collate=3, hand_off=2)
    assert astuple(run.loader().worker_times) == approx((0.02, 0.003, 0.002, 0.0015))


@pytest.mark.parametrize(
    ("lost", "lost_per_batch"),
    [
        ([4] * 22, 4),
        ([4, None] * 11, 4),
        ([13, None] * 11, 13),
        ([4] * 6 + [None] * 16, 4),
        ([4] * 5 + [None] * 17, None),
    ],
    ids=["all timed", "half timed", "more than the wait", "four timed", "three timed"],
)
def test_the_gpus_loss_is_estimated_from_the_timed_calls(lost, lost_per_batch):
    run, trainer = one_trainer()
    trainer.epoch(trainer.source(), [10] * 22, 40, lost=lost)
    device = run.loader().device
    expected = (None, None) if lost_per_batch is None else (20 * lost_per_batch / 1000, lost_per_batch / 50)
    assert (device.lost_seconds, device.lost_fraction) == approx(expected)


def test_copies_to_the_gpu():
    run, trainer = one_trainer()
    source = trainer.source()
    trainer.epoch(source, [10] * 9, 40)
    trainer.fields["cards"] = {0: GpuCard(0, "H100")}
    for time, pageable_ms in enumerate((1, 2, 90)):
        trainer.add("device", time=time, source=source, kind=DeviceMetric.COPY, nanoseconds=pageable_ms * MS, bytes=100)
        trainer.add("device", time=time, source=source, kind=DeviceMetric.PINNED_COPY, nanoseconds=MS, bytes=300)
        trainer.add("device", time=time, source=source, kind=DeviceMetric.PINNED, bytes=5000 - time)
    assert astuple(run.loader().device) == ("H100", None, None, approx(0.003), 400, 0.75, 5000)


@pytest.mark.parametrize(("iterable", "start_up", "refill"), [(False, 0.13, 0), (True, 0.03, 0.1)])
def test_the_excess_of_a_workers_first_batch_is_start_up(iterable, start_up, refill):
    run, trainer = one_trainer()
    source = trainer.source(num_workers=2, iterable=iterable)
    trainer.epoch(source, [5] * 10, 5, opening=20)
    trainer.fields["launches"] = (WorkerLaunch(source, 0, 6 * MS), WorkerLaunch(source, 6 * MS, 16 * MS))
    for number in range(2):
        worker = run.worker(trainer, number)
        worker.now = 49 + 2 * number
        for fetch in (108, 8, 8, 8, 8):
            worker.work(fetch, collate=2)
    profile = run.profile()
    assert profile.worker_startup == approx((2, 0.008, start_up, refill))
    assert profile.fetch_times.tolist() == approx([0.01] * 10)


def test_where_few_batches_were_timed_the_stages_give_their_mean():
    run, trainer = one_trainer()
    trainer.epoch(trainer.source(num_workers=1), [5] * 20, 5)
    worker = run.worker(trainer)
    for fetch in (10, 30):
        worker.work(fetch)
    worker.spend("decode", cpu=80)
    assert run.profile().fetch_times.tolist() == approx([0.002, 0.006])


@pytest.mark.parametrize(
    ("counts", "iterable", "busy"),
    [([10, 10, 9, 9], True, 4), ([20, 20, 0, 0], True, 2), ([40, 5, 5, 5], True, 1), ([40, 0, 0, 0], False, 4)],
)
def test_busy_workers(counts, iterable, busy):
    run, trainer = one_trainer()
    trainer.epoch(trainer.source(num_workers=4, iterable=iterable), [1], 1)
    for number, count in enumerate(counts):
        worker = run.worker(trainer, number)
        for _ in range(count):
            worker.work(1)
    assert (run.profile().batches_by_worker, run.profile().busy_workers) == (counts, busy)


@pytest.mark.parametrize(("receive_ms", "pin_memory", "starved_ms"), [(2, False, 18), (15, False, 14), (2, True, 20)])
def test_starving_leaves_out_the_epochs_ends_and_the_cost_of_receiving(receive_ms, pin_memory, starved_ms):
    run, trainer = one_trainer()
    source = trainer.source(num_workers=1, pin_memory=pin_memory)
    trainer.epoch(source, [500] + [20] * 10, 5, closing=300, receive=1000 * receive_ms)
    run.worker(trainer).work(20)
    assert run.profile().starved_seconds == approx(10 * starved_ms / 1000)


@pytest.mark.parametrize(("quota", "affinity", "cores"), [(None, None, 4), (3, None, 1.5), (None, (0, 1, 5), 3)])
def test_the_usable_cores_are_a_ranks_part_of_the_host(quota, affinity, cores):
    run = BuiltRun(cpu_limit=quota)
    for rank in range(2):
        trainer = run.trainer()
        trainer.epoch(trainer.source(rank=rank), [1], 1)
        run.worker(trainer).fields["setup"] = WorkerSetup(cores=affinity)
    assert run.profile().cores == cores


def test_snapshots_give_the_median_batch_the_gil_and_the_native_threads():
    run, trainer = one_trainer()
    trainer.epoch(trainer.source(num_workers=2), [1], 1)
    for number, sizes in enumerate([(900, 10), (50,)]):
        worker = run.worker(trainer, number)
        for size in sizes:
            gil = GilCounts(looks=size, held=1, pool_looks=16)
            batch = BatchStructure(4, size, 0, 1)
            worker.snapshot(batch=batch, gil=gil, cpu=3 * size, own_cpu=10, native_threads=2 if number else None)
    profile = run.profile()
    assert (profile.median_batch.bytes, profile.gil) == (50, GilCounts(looks=60, held=2, pool_looks=32))
    assert (profile.native_thread_factor, profile.has_thread_pool) == (15, True)


def test_the_cores_speed_is_averaged_over_time_and_blocked_time_does_not_go_with_it():
    run, trainer = one_trainer()
    trainer.epoch(trainer.source(), [100] * 10, 0)
    trainer.spend("decode", cpu=750, blocked=250)
    for trainer.now, yardstick in [(0, 1), (100, 1), (400, 2)]:
        trainer.weigh(TimeKind.YARDSTICK, yardstick)
    assert (run.profile().core_speed, run.profile().loading_cpu_share) == approx(((1000 + 3 * 750) / 4, 0.75))


@pytest.mark.parametrize(("receiving", "is_unsampled"), [(600, True), (400, False)])
def test_a_wait_on_a_queue_shows_workers_that_were_not_sampled(receiving, is_unsampled):
    run, trainer = one_trainer()
    trainer.epoch(trainer.source(), [100] * 10, 0)
    trainer.spend("take", frame("Queue.get", "multiprocessing.queues", origin="stdlib"), blocked=receiving)
    trainer.spend("decode", cpu=1000 - receiving)
    assert any("workers that were not sampled" in note for note in run.report().notes) == is_unsampled


def test_long_pauses_count_only_inside_an_epoch():
    run, trainer = one_trainer()
    source = trainer.source()
    for trainer.now in (1000, 3000):
        trainer.epoch(source, [50] * 10, 50)
    for trainer.now, pause in [(500, 21), (1040, 22), (1090, 23), (1190, 19), (2500, 24), (3500, 20), (9000, 25)]:
        trainer.weigh(TimeKind.COLLECTING, pause)
    pauses = gc_pauses_in_epochs(run.profile().recording.consumers[0])
    assert (pauses["nanoseconds"] // MS).tolist() == [22, 23, 20]


def test_rivals_for_the_gil_are_counted_by_line():
    run, trainer = one_trainer()
    trainer.epoch(trainer.source(), [1], 1)
    for function in ("log", "poll", "log"):
        trainer.weigh(TimeKind.RIVAL, 1, trainer.stack("run", function))
    trainer.weigh(TimeKind.CPU, 1, trainer.stack("decode"))
    assert count_gil_rivals(run.profile()) == {frame("log"): 2, frame("poll"): 1}


def slow_batches_among(fetches, step=1, wait=100, workers=1):
    run, trainer = one_trainer()
    trainer.epoch(trainer.source(num_workers=workers), [wait] * len(fetches), step)
    worker = run.worker(trainer)
    for fetch in fetches:
        worker.work(fetch)
        worker.spend("decode" if fetch == fetches[0] else "download", cpu=fetch)
    return find_slow_batches(run.profile())


def test_slow_batches_are_found_with_their_stage():
    slow = slow_batches_among([10] * 38 + [160, 160])
    assert (slow.seconds.tolist(), slow.usual_seconds, slow.share) == (approx([0.16] * 2), approx(0.01), approx(3 / 7))
    assert slow.stage.name == "download"


@pytest.mark.parametrize(
    ("fetches", "options", "is_found"),
    [
        ([10] * 38 + [90, 90], {}, False),
        ([10] * 39 + [900], {}, False),
        ([10] * 39 + [1100], {}, True),
        ([10] * 30 + [39] * 10, {}, False),
        ([10] * 30 + [41] * 10, {}, True),
        ([10] * 29 + [200] * 11, {}, False),
        ([10] * 38 + [160, 160], {"step": 170}, False),
        ([10] * 38 + [160, 160], {"step": 85, "workers": 2}, False),
        ([100] * 39 + [1200], {"wait": 60}, False),
        ([100] * 39 + [1200], {"wait": 50}, True),
    ],
)
def test_slow_batches_must_be_rare_long_and_costly(fetches, options, is_found):
    assert (slow_batches_among(fetches, **options) is not None) == is_found


def test_epochs_and_batches_at_a_time():
    run, trainer = one_trainer()
    source = trainer.source()
    for trainer.now in (100, 1000):
        trainer.epoch(source, [10] * 3, 10, opening=5, after={0: trainer.snapshot, 2: trainer.snapshot})
    profile = run.profile()
    assert [profile.epoch_at(time * MS) for time in (0, 999, 1000)] == [0, 0, 1]
    assert [(times // MS).tolist() for times in profile.epoch_start_intervals] == [[100, 1000], [115, 1015]]
    pairs = [[profile.batches_before(snapshot) for snapshot in pair] for pair in profile.trainer_snapshot_pairs]
    assert (pairs, profile.seconds_in(CallKind.OPENED)) == ([[0, 2], [3, 5]], approx(0.01))


def test_a_second_process_of_the_same_attempt_does_not_warm_up_again():
    run = BuiltRun()
    for started in (0, 9000):
        trainer = run.trainer(started=started)
        trainer.epoch(trainer.source(), [10] * 20, 30)
    assert run.loader().steady.batches == 38


@pytest.mark.parametrize(("timed", "seconds"), [(17, 0.004), (18, 0.01), (24, 0.01), (25, 0.004)])
def test_timed_batches_stand_as_they_are_if_they_are_the_loops_and_the_prefetched_ones(timed, seconds):
    run, trainer = one_trainer()
    source, worker = trainer.source(num_workers=1), run.worker(trainer)
    for _ in range(2):
        trainer.epoch(source, [5] * 10, 5)
    for _ in range(timed):
        worker.work(10)
    worker.spend("decode", cpu=80)
    worker.spend(frame("_worker_loop", "torch.utils.data._utils.worker"), "seed", cpu=500)
    assert run.profile().fetch_times.tolist() == approx([seconds] * timed)


def test_a_snapshot_belongs_to_its_batch_when_a_collection_lengthens_the_call():
    run, trainer = one_trainer()
    trainer.epoch(trainer.source(), [10] * 3, 10)
    for trainer.now in (8, 31):  # before the end of the first call, and after the end of the second
        trainer.snapshot()
    profile = run.profile()
    assert [profile.batches_before(snapshot) for snapshot in profile.trainer_snapshot_pairs[0]] == [0, 1]
