"""The rows that a loop over a watched iterable leaves, on a fake clock."""

import copy
import gc
import pickle
import queue
import threading
from collections import UserList
from concurrent.futures import Future, ThreadPoolExecutor
from types import GeneratorType

import pytest
from recorder_support import MS, calls_of_kind, durations_ms, total_ms

import unstall
from unstall.capture.recorder import epoch, process
from unstall.capture.recorder.loader import find_rank_and_world_size
from unstall.runfile.codes import UNKNOWN, CallFlag, CallKind, TimeKind

OPENED, BATCH, EXHAUSTED = CallKind.OPENED, CallKind.BATCH, CallKind.EXHAUSTED


class Batches:
    """Takes `open_ms` for `iter()`, and `batch_ms` of work for each batch of 4 samples."""

    def __init__(self, clock, count, batch_ms=1, open_ms=0):
        self.clock, self.count, self.batch_ms, self.open_ms = clock, count, batch_ms, open_ms

    def __iter__(self):
        self.clock.sleep(self.open_ms)
        return (self.clock.work(self.batch_ms) or [0] * 4 for _ in range(self.count))


def test_the_wait_is_the_time_in_iter_and_next_and_not_in_the_step(clock, finish):
    for _ in unstall.watch(Batches(clock, 2, batch_ms=3, open_ms=5)):
        clock.work(10)
    stream = finish()
    starts, ends = ((stream.calls[column] - clock.started) // MS for column in ("start", "end"))
    rows = list(zip(stream.calls["kind"], starts, ends, stream.calls["samples"], strict=True))
    assert rows == [(OPENED, 0, 5, UNKNOWN), (BATCH, 5, 8, 4), (BATCH, 18, 21, 4), (EXHAUSTED, 31, 31, UNKNOWN)]
    assert (total_ms(stream, TimeKind.TOTAL_WALL), total_ms(stream, TimeKind.TOTAL_CPU)) == (11, 6)
    assert (stream.end.time, stream.end.error) == (clock.now, None)


def test_quick_batches_are_all_kept_in_order_although_few_are_measured(clock, finish):
    list(unstall.watch(Batches(clock, 1000)))
    stream = finish()
    batches = calls_of_kind(stream)
    assert stream.calls["kind"].tolist() == [OPENED, *[BATCH] * 1000, EXHAUSTED]
    assert batches["start"].tolist() == list(range(clock.started, clock.now, MS))
    assert set(batches["samples"].tolist()) == {4} and set(durations_ms(stream)) == {1}
    is_measured = (batches["flags"] & CallFlag.PROBED).astype(bool)
    assert is_measured[:15].all() and 30 <= is_measured.sum() <= 60
    assert total_ms(stream, TimeKind.TOTAL_WALL) == total_ms(stream, TimeKind.TOTAL_CPU) == 1000


def test_a_flood_of_batches_is_written_without_the_background_thread(clock, recorder, monkeypatch):
    monkeypatch.setattr(epoch, "_FLOOD_VALUES", 30)
    monkeypatch.setattr(process, "_MAX_BUFFERED_BYTES", 2000)
    for _ in unstall.watch(Batches(clock, 2000)):
        assert recorder.writer.packed_bytes <= 4000


def test_one_long_call_among_quick_ones_is_measured_as_what_it_was(clock, finish):
    list(unstall.watch((clock.sleep(500) if number == 100 else clock.work(1)) or [0] for number in range(201)))
    stream = finish()
    assert total_ms(stream, TimeKind.TOTAL_WALL) == 700
    assert 200 <= total_ms(stream, TimeKind.TOTAL_CPU) <= 250


@pytest.mark.parametrize("count", [2, 100], ids=["whole rows", "quick rows"])
def test_a_break_ends_the_epoch_after_its_last_batch(clock, finish, count):
    for number, _ in enumerate(unstall.watch(Batches(clock, 1000)), 1):
        if number == count:
            break
    assert finish().calls["kind"].tolist() == [OPENED, *[BATCH] * count, CallKind.RELEASED]


def test_an_exception_passes_through_without_frames_of_unstall(clock, finish):
    def broken():
        yield [0]
        clock.work(2)
        raise KeyError("no such shard")

    with pytest.raises(KeyError) as raised:
        list(unstall.watch(broken()))
    assert {str(entry.path) for entry in raised.traceback} == {__file__}
    assert durations_ms(finish(), CallKind.FAILED) == [2]


def test_each_pass_is_an_epoch_and_an_exhausted_iterator_adds_nothing(clock, finish):
    loader = unstall.watch(Batches(clock, 1))
    for _ in range(2):
        iterator = iter(loader)
        assert (list(iterator), list(iterator)) == ([[0] * 4], [])
    calls = finish().calls
    assert calls["kind"].tolist() == [OPENED, BATCH, EXHAUSTED] * 2
    assert len(set(calls["epoch"].tolist())) == 2 and len(set(calls["source"].tolist())) == 1


def test_only_the_outer_of_two_nested_loaders_is_timed(clock, finish):
    inner = unstall.watch(Batches(clock, 3, batch_ms=2), name="inner")
    list(unstall.watch((clock.work(1) or batch for batch in iter(inner)), name="outer"))
    stream = finish()
    (link,) = stream.links
    assert (stream.sources[link.inner].name, stream.sources[link.outer].name) == ("inner", "outer")
    assert durations_ms(stream) == [3, 3, 3] and set(calls_of_kind(stream)["source"].tolist()) == {link.outer}


def test_loaders_share_a_key_if_one_line_rebuilds_them_but_not_if_it_builds_them_side_by_side(finish):
    for _ in range(2):
        for loader in [unstall.watch([[0]]) for _ in ("train", "val")]:
            list(loader)
    list(unstall.watch([[0]]))
    train, val, train_again, val_again, other = (source.key for source in finish().sources.values())
    assert (train, val) == (train_again, val_again) and len({train, val, other}) == 3


@pytest.mark.parametrize(
    ("count_fn", "samples", "notes"),
    [
        (lambda batch: 7, 7, ()),
        (lambda batch: -3, UNKNOWN, ()),
        (lambda batch: 2**31, UNKNOWN, ()),
        (lambda batch: 1 / 0, UNKNOWN, ("Counting the samples of a batch raised ZeroDivisionError.",)),
    ],
)
def test_the_users_count_function(finish, count_fn, samples, notes):
    list(unstall.watch([[0], [0]], count_fn=count_fn))
    stream = finish()
    assert (calls_of_kind(stream)["samples"].tolist(), stream.notes) == ([samples] * 2, notes)


def test_a_batch_of_another_structure_is_counted_anew_and_a_future_is_flagged(finish):
    list(unstall.watch([*[[0] * 3] * 40, {"ids": [0] * 5}, Future()]))
    batches = calls_of_kind(finish())
    assert batches["samples"].tolist() == [*[3] * 40, 5, UNKNOWN]
    assert (batches["flags"] & CallFlag.UNTIMED).tolist() == [*[0] * 41, CallFlag.UNTIMED]


def test_freeing_the_previous_batch_is_timed_where_the_line_only_assigns(clock, finish):
    class Heavy(list):
        def __del__(self):
            clock.work(4)

    for _ in unstall.watch(Heavy() for _ in range(40)):
        clock.work(1)
    for _ in range(3):
        clock.work(len(next(iter(unstall.watch([[0] * 9])))))
    assert durations_ms(finish(), CallKind.FREED) == [4] * 39


def test_only_long_garbage_collections_get_a_row(clock, finish):
    class Cycle:
        def __init__(self, milliseconds):
            self.itself, self.milliseconds = self, milliseconds

        def __del__(self):
            clock.work(self.milliseconds)

    for milliseconds in (4, 6):
        Cycle(milliseconds)
        gc.collect(1)
    assert total_ms(finish(), TimeKind.COLLECTING) == 6


def test_the_trainer_is_timed_where_it_takes_batches_from_a_prefetch_thread(clock, finish):
    class SlowQueue(queue.Queue):
        def _get(self):
            clock.sleep(7)
            return super()._get()

    batches, unrelated = SlowQueue(), SlowQueue()
    thread = threading.Thread(target=lambda: [batches.put(batch) for batch in unstall.watch(Batches(clock, 3))])
    thread.start(), thread.join()
    unrelated.put("a log line")
    for source in (batches, unrelated, batches, batches):
        source.get()
    stream = finish()
    assert durations_ms(stream, CallKind.RELAYED) == [7, 7, 7]
    assert (calls_of_kind(stream)["flags"] & CallFlag.OFF_MAIN).tolist() == [CallFlag.OFF_MAIN] * 3


def test_only_the_futures_of_a_pool_that_carry_a_batch_are_waits(clock, finish):
    batches = iter(unstall.watch(Batches(clock, 9)))
    clock.sleep(1000)
    with ThreadPoolExecutor(1) as pool:
        futures = [pool.submit(*call) for call in [(next, batches), (abs, 1)] * 2]
    assert [future.result() for future in futures] == [[0] * 4, 1] * 2
    assert len(calls_of_kind(finish(), CallKind.RELAYED)) == 2


def test_a_watched_iterable_has_the_attributes_methods_and_copies_of_its_own(finish):
    watched = unstall.watch(loader := UserList([[1], [2]]), role="eval")
    watched.dataset = range(2)
    assert (len(watched), loader.dataset, hasattr(watched, "__next__")) == (2, range(2), False)
    assert not hasattr(unstall.watch(iter([])), "__len__")
    assert pickle.loads(pickle.dumps(unstall.watch([[1]]))) == [[1]]
    iterator = iter(copy.deepcopy(watched))
    assert isinstance(iterator, GeneratorType) and iterator.gi_running is False and list(iterator) == loader
    assert [(source.name, source.role) for source in finish().sources.values()] == [("range", "eval")]


def test_a_loader_goes_on_unrecorded_after_the_recording_has_ended(clock, finish):
    iterator = iter(unstall.watch(Batches(clock, 100)))
    for _ in range(50):
        next(iterator)
    assert len(calls_of_kind(finish())) == 50
    assert len(list(iterator)) == 50 and len(calls_of_kind(finish())) == 50


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, (0, None)),
        ({"RANK": "2", "WORLD_SIZE": "4", "SLURM_PROCID": "1"}, (2, 4)),
        ({"RANK": "none", "PMI_RANK": "3"}, (3, None)),
        ({"OMPI_COMM_WORLD_RANK": "1", "OMPI_COMM_WORLD_SIZE": "2"}, (1, 2)),
        ({"SLURM_PROCID": "1", "SLURM_NTASKS": "8"}, (1, 8)),
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "8"}, (0, None)),
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "8", "SLURM_STEP_NUM_TASKS": "4"}, (0, 4)),
    ],
)
def test_the_rank_comes_from_the_launchers_variables(monkeypatch, variables, expected):
    monkeypatch.setattr("os.environ", variables)
    assert find_rank_and_world_size() == expected
