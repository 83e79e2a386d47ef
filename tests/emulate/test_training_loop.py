"""Which samples each rank reads, what falls due when, and how the loop spends and measures its time."""

import contextlib
import itertools
import statistics
import sys
import time
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import wait_until

from unstall.common.errors import UnstallError, UsageError
from unstall.emulate import delays, loop, schedule
from unstall.emulate.config.workload import Checkpoint, Dataset, Evaluation, Reader, Time, Train, Workflow, Workload
from unstall.emulate.data import generation
from unstall.emulate.data.listing import find_files
from unstall.emulate.loaders import create_loader
from unstall.emulate.loaders.fetching import Fetcher
from unstall.emulate.loaders.shard import Shard, permute
from unstall.emulate.outputs.trace import SampleTrace
from unstall.emulate.ranks import Ranks, join_job, run_forked

SHUFFLES = st.sampled_from(["off", "seed"])


def make_workload(files, per_file=1, batch=1, **reader):
    dataset = Dataset(num_files_train=files, num_samples_per_file=per_file)
    return Workload(dataset=dataset, reader=Reader(batch_size=batch, **reader))


def make_shard(workload, rank=0, ranks=1):
    return Shard(workload, "train", None, rank, ranks)


def samples(shard, epoch=1, **options):
    return [sample for batch in shard.batches(epoch, range(shard.steps), **options) for sample in batch]


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.integers(1, 40), st.integers(1, 7), st.integers(1, 5), st.integers(1, 5), SHUFFLES, SHUFFLES)
def test_every_rank_takes_the_same_steps_and_reads_no_sample_twice(files, per_file, batch, ranks, by_file, by_sample):
    workload = make_workload(files, per_file, batch, file_shuffle=by_file, sample_shuffle=by_sample)
    total = files * per_file
    read = [samples(make_shard(workload, rank, ranks)) for rank in range(ranks)]
    assert {len(set(own)) for own in read} == {len(own) for own in read} == {total // batch // ranks * batch}
    assert set().union(*read) <= set(range(total))
    if total % (batch * ranks) == 0:
        assert [sorted(own) for own in read] == np.arange(total).reshape(ranks, -1).tolist()


def test_a_shuffle_follows_the_seed_and_the_epoch():
    workload = make_workload(500, sample_shuffle="seed")
    changing, fixed = make_shard(workload), make_shard(replace(workload, train=Train(seed_change_epoch=False)))
    assert samples(changing, 1)[:6] == [9, 468, 284, 182, 232, 441]
    assert samples(changing, 1) != samples(changing, 2)
    assert samples(fixed, 1) == samples(fixed, 2)
    assert abs(np.corrcoef(samples(changing), range(500))[0, 1]) < 0.15
    assert np.mean(np.abs(np.diff(samples(changing))) == 1) < 0.02


def test_a_shuffle_of_files_keeps_their_samples_in_order():
    by_file = samples(make_shard(make_workload(20, 5, file_shuffle="seed")))
    assert by_file == samples(make_shard(make_workload(20, 5, sample_shuffle="seed")), keep_files_together=True)
    files = np.reshape(by_file, (20, 5))
    assert (np.diff(files) == 1).all() and sorted(files[:, 0]) == list(range(0, 100, 5)) != list(files[:, 0])


def test_billions_of_samples_are_shuffled_without_a_list_of_them():
    places = permute(np.arange(10_000), 5 * 10**9, seed=1)
    assert len(set(places.tolist())) == 10_000 and places.mean() == pytest.approx(2.5e9, rel=0.03)


@pytest.mark.parametrize(
    ("loader", "threads", "prefetch", "expected"),
    [("builtin", 2, 5, (2, 3)), ("pytorch", 4, 0, (4, 2)), ("pytorch", 0, 3, (0, 3)), ("tensorflow", 4, 3, (0, 3))],
)
def test_the_prefetch_size_is_shared_among_the_workers(loader, threads, prefetch, expected):
    shard = make_shard(make_workload(8, data_loader=loader, read_threads=threads, prefetch_size=prefetch))
    assert (shard.worker_count, shard.prefetch_factor) == expected


def test_the_sample_that_is_handed_on_has_the_configured_size():
    workload = make_workload(8)
    computing = replace(workload, train=Train(computation_time=Time(mean=1)))
    resized = replace(workload, dataset=Dataset(record_length_bytes_resize=100))
    shaped = make_workload(8, transformed_record_dims=(3, 4), transformed_record_element_type="float32")
    assert make_shard(workload).create_dummy_sample() is None
    sizes = [make_shard(variant).create_dummy_sample().nbytes for variant in (computing, resized, shaped)]
    assert sizes == [65536, 100, 48]


@pytest.fixture
def traced_shard(tmp_path):
    """Generate 12 files of 528 bytes, and return a function that makes a shard of them with reader options."""
    dataset = Dataset(data_folder=str(tmp_path), format="npy", num_files_train=12, record_length_bytes=400)
    workload = Workload(dataset=dataset, train=Train(computation_time=Time(mean=1)))
    generation.generate_dataset(workload, Ranks(), lambda *_: None, print)

    def make(**reader):
        with_reader = replace(workload, reader=Reader(data_loader="builtin", **reader))
        return Shard(with_reader, "train", find_files(workload, "train"), 0, 1, SampleTrace(tmp_path / "trace"))

    return make


def test_a_worker_reads_ahead_only_as_far_as_the_prefetch_size(traced_shard, tmp_path):
    def samples_read():
        return (tmp_path / "trace").read_text().count('"item"')

    with contextlib.closing(create_loader(traced_shard(read_threads=1, prefetch_size=3))) as loader:
        batches = loader.epoch(1)
        assert next(batches) == 528
        wait_until(lambda: samples_read() >= 4)
        time.sleep(0.05)
        assert samples_read() == 4
        assert list(batches) == [528] * 11
        assert list(loader.epoch(2)) == [528] * 12


def test_each_sample_is_preprocessed_on_a_core_and_asleep(traced_shard, monkeypatch):
    spent = []
    monkeypatch.setattr(delays, "burn_cpu", lambda seconds: spent.append(("cpu", seconds)))
    monkeypatch.setattr(delays.Sleeper, "sleep", lambda _, seconds: spent.append(("sleep", seconds)))
    shard = traced_shard(preprocess_cpu_time=Time(mean=2), preprocess_time=Time(mean=3))
    assert Fetcher(shard, 0, decode=False).fetch(1, [4, 5]) == 2 * 528
    assert spent == [("cpu", 2), ("sleep", 3)] * 2


@pytest.mark.parametrize(
    ("checkpoint", "saves"),
    [
        (Checkpoint(checkpoint_after_epoch=2, epochs_between_checkpoints=2), [(2, 9), (4, 9)]),
        (Checkpoint(steps_between_checkpoints=3), [(epoch, step) for epoch in range(1, 6) for step in (3, 6)]),
        (Checkpoint(steps_between_checkpoints=8), [(epoch, 8) for epoch in range(1, 6)]),
        (Checkpoint(steps_between_checkpoints=0), []),
        (Checkpoint(checkpoint_after_epoch=6, num_checkpoints_read=1), []),
    ],
)
def test_checkpoints_come_when_due(checkpoint, saves):
    workflow = Workflow(checkpoint=True)
    workload = replace(make_workload(16), workflow=workflow, train=Train(epochs=5), checkpoint=checkpoint)
    assert (schedule.planned_saves(workload, ranks=2), schedule.planned_loads(workload)) == (saves, [])


def test_an_absurd_number_of_checkpoints_is_refused(monkeypatch):
    monkeypatch.setattr(schedule, "_MAX_SAVES", 7)
    workload = Workload(workflow=Workflow(checkpoint=True), checkpoint=Checkpoint(steps_between_checkpoints=1))
    with pytest.raises(UsageError, match="over 7 checkpoints"):
        schedule.planned_saves(workload, 1)


def test_evaluations_come_when_due():
    evaluation = Evaluation(eval_after_epoch=2, epochs_between_evals=3)
    workload = Workload(workflow=Workflow(evaluation=True), evaluation=evaluation)
    assert [epoch for epoch in range(1, 10) if schedule.evaluates_after(workload, epoch)] == [2, 5, 8]


@pytest.mark.parametrize(
    ("distribution", "mean", "stdev"),
    [
        (Time(mean=0.3), 0.3, 0),
        (Time(mean=1, stdev=0.1), 1, 0.1),
        (Time(stdev=1), 0.798, 0.603),
        (Time(type="uniform", min=1, max=3), 2, 0.577),
        (Time(type="gamma", shape=4, scale=0.5), 2, 1),
        (Time(type="exponential", scale=2), 2, 2),
        (Time(type="poisson", lam=4), 4, 2),
    ],
)
def test_times_follow_their_distribution(distribution, mean, stdev):
    drawn = list(itertools.islice(delays.draw_seconds(distribution, 1), 20_000))
    assert (statistics.fmean(drawn), np.std(drawn)) == pytest.approx((mean, stdev), rel=0.03, abs=1e-9)


class FakeClock:
    """A clock that moves only when it is told to."""

    def __init__(self):
        self.now = 0.0

    def advance(self, seconds):
        self.now += seconds
        return self.now


def test_steps_take_their_time_although_sleeps_overshoot(monkeypatch):
    clock, overshoots = FakeClock(), itertools.cycle([0.000_08] * 99 + [0.003])
    monkeypatch.setattr(delays, "perf_counter", lambda: clock.advance(1e-6))
    monkeypatch.setattr(delays, "time", SimpleNamespace(sleep=lambda time: clock.advance(time + next(overshoots))))
    accelerator, sleeper = delays.Accelerator(), delays.Sleeper()
    for step in (lambda: accelerator.compute(clock.now, 0.0005), lambda: sleeper.sleep(0.0005)):
        started = clock.now
        for _ in range(2000):
            step()
        assert clock.now - started == pytest.approx(1, rel=0.01)


def test_a_step_keeps_the_configured_cores_busy(monkeypatch):
    started = time.thread_time()
    delays.burn_cpu(0.002)
    assert time.thread_time() - started >= 0.002
    burned = []
    monkeypatch.setattr(delays, "burn_cpu", burned.append)
    delays.Accelerator(busy_cores=1.5).compute(time.perf_counter(), 0.004)
    assert burned == [0.003, 0.003]


@pytest.fixture
def run_loop(monkeypatch):
    """Return a function that runs the loop on a fake clock, and returns its epochs and checkpoint calls.

    A batch takes 1 s and has 10 bytes, and a barrier takes 0.25 s. A checkpoint takes 100 s to prepare, 7 s to save and
    5 s to load.
    """
    clock, calls = FakeClock(), []
    monkeypatch.setattr(loop, "perf_counter", lambda: clock.now)
    monkeypatch.setattr(loop, "time", SimpleNamespace(time=lambda: clock.now, sleep=clock.advance))
    monkeypatch.setattr(delays.Accelerator, "compute", lambda _, started, seconds: clock.advance(seconds))

    def timed(name, seconds):
        def call(checkpoint):
            calls.append((name, *checkpoint))
            clock.advance(seconds)
            return 1000

        return call

    checkpointer = SimpleNamespace(prepare=timed("prepare", 100), save=timed("save", 7), load=timed("load", 5))
    monkeypatch.setattr(loop, "Checkpointer", lambda *_: checkpointer)

    def load_batches(_):
        for _ in range(5):
            clock.advance(1)
            yield 10

    class RecordedResults:
        def __init__(self):
            self.epochs = []
            self.epoch_ended = self.epochs.append

        def __getattr__(self, event):
            return lambda *_: None

    def run(workload):
        ranks, results = SimpleNamespace(size=2, barrier=lambda: clock.advance(0.25)), RecordedResults()
        loader = SimpleNamespace(epoch=load_batches)
        shards = [Shard(workload, split, None, 0, 2) for split in workload.read_splits]
        runners = {shard.split: loop.StepRunner(shard, loader, ranks) for shard in shards}
        loop.TrainingLoop(workload, ranks, runners, results).run()
        return results.epochs, calls

    return run


def test_an_epoch_is_cut_into_blocks_at_its_checkpoints_and_timed(run_loop):
    workload = Workload(
        workflow=Workflow(evaluation=True, checkpoint=True),
        dataset=Dataset(num_files_train=10, num_files_eval=10),
        train=Train(epochs=2, computation_time=Time(mean=2)),
        evaluation=Evaluation(eval_time=Time(mean=0.5), eval_after_epoch=2),
        checkpoint=Checkpoint(steps_between_checkpoints=2),
    )
    (first, second), calls = run_loop(workload)
    assert [(block.first_step, block.seconds) for block in second.blocks] == [(0, 6.5), (2, 6.5), (4, 3.25)]
    block = second.blocks[1]
    times = [list(steps) for steps in (block.step_offsets, block.load, block.compute, block.proc)]
    assert times == [[0, 3.25], [1, 1], [2, 2], [3, 3]]
    assert [(save.number, save.seconds, save.bytes) for save in second.saves] == [(1, 7, 1000), (2, 7, 1000)]
    assert calls[4:] == [("prepare", 2, 2), ("save", 2, 2), ("prepare", 2, 4), ("save", 2, 4)]
    assert (second.seconds, second.read_bytes) == (16.25 + 2 * 107.25 + 0.25, 50)
    assert (first.evaluation, second.evaluation.seconds, second.end - second.start) == (None, 7.5, second.seconds + 7.5)


def test_a_checkpoint_at_the_end_of_an_epoch_is_named_after_the_next_step(run_loop):
    workload = replace(make_workload(10), workflow=Workflow(checkpoint=True))
    [epoch], calls = run_loop(workload)
    assert ([len(block.proc) for block in epoch.blocks], calls) == ([5], [("prepare", 1, 6), ("save", 1, 6)])


@pytest.mark.parametrize(("rank_sync", "barrier"), [(False, 0), (True, 0.25)])
def test_pauses_between_checkpoints_are_not_timed_but_a_rank_sync_is(run_loop, rank_sync, barrier):
    plan = Checkpoint(num_checkpoints_write=2, num_checkpoints_read=1, time_between_checkpoints=30, rank_sync=rank_sync)
    [epoch], calls = run_loop(Workload(workflow=Workflow(train=False, checkpoint=True), checkpoint=plan))
    assert [call for call in calls if "prepare" not in call] == [("save", 1, 1), ("save", 1, 2), ("load", 1, 1)]
    transfers = [(transfer.number, transfer.seconds - barrier) for transfer in (*epoch.saves, *epoch.loads)]
    assert transfers == [(1, 7), (2, 7), (1, 5)]
    assert epoch.seconds == 3 * (30.25 + barrier) + 2 * 107 + 5


def test_a_loader_that_ends_early_is_an_error(run_loop):
    with pytest.raises(UnstallError, match="ran out after 5 of 6 steps"):
        run_loop(make_workload(12))


def test_forked_ranks_meet_and_return_their_results_or_an_error():
    def meet(ranks):
        ranks.barrier()
        return ranks.rank, ranks.size

    def fail_on_second(ranks):
        if ranks.rank == 1:
            raise UsageError("planted")
        ranks.barrier()

    assert run_forked(meet, 3) == [(0, 3), (1, 3), (2, 3)]
    with pytest.raises(UsageError, match="planted"):
        run_forked(fail_on_second, 2)


def test_a_launcher_of_another_mpi_is_refused(monkeypatch):
    lonely_mpi = SimpleNamespace(COMM_WORLD=SimpleNamespace(Get_size=lambda: 1))
    monkeypatch.setitem(sys.modules, "mpi4py.MPI", lonely_mpi)
    monkeypatch.setenv("SLURM_NTASKS", "4")
    assert join_job().size == 1
    monkeypatch.setenv("PMI_SIZE", "4")
    with pytest.raises(UnstallError, match="started 4 ranks, but MPI sees only one"):
        join_job()
