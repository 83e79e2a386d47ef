"""A loader and its training loop, reduced to what decides their speed."""

from __future__ import annotations

import heapq
import itertools
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from unstall.runfile.run import RowArray


@dataclass(frozen=True, kw_only=True)
class Pipeline:
    """Times are seconds as they would be with a core to spare; the replay adds the waits for one."""

    epochs: tuple[int, ...]
    """The batches in each."""
    work: RowArray
    """To make each of a run of typical batches."""
    work_cores: float
    """How many cores that keeps busy: under 1 if it blocks, and over 1 if it has threads."""
    step: RowArray
    step_on_cpu: float
    """The part of a step that needs the CPU; the rest is the accelerator's."""
    step_cores: float

    workers: int
    usable_workers: int | None = None
    """If the dataset has work for only so many."""
    prefetch: int = 2
    in_order: bool = True
    persistent: bool = False
    background: bool = False
    """A thread of the program's own reads the loader, so the step does not wait while that receives a batch."""

    # For each batch that comes from a worker.
    send: float
    receive: float
    receive_delay: float
    """More, while the worker is busy and slow to give up its GIL."""
    freeing: float
    serial: float = 0
    """The loader's own work in the trainer."""
    sharing: float
    """The part of `work` that goes on writing into shared memory, which a loader without workers is spared."""

    # For each epoch.
    opening: float
    refill: float = 0
    """Each worker's first batch takes so much longer."""

    # For each worker that starts.
    launch: float
    start_up: float
    shutdown: float

    cores: float
    other_load: float = 0
    """The cores that other programs use."""


if TYPE_CHECKING:
    from unstall.runfile.run import RowArray

MAX_BATCHES = 500
_MAX_EPOCHS = 20
_MIN_ROUNDS = 12  # of all the workers, or the first wave of batches would weigh too much
_CROWDING = 1.04  # switching and colder caches cost about 3% each time the demand for the cores doubles

Task = Iterator[tuple[float, float] | None]
"""Yields the seconds that it needs and the cores that it keeps busy meanwhile, or None to wait until it is woken."""


def replay_seconds(pipeline: Pipeline) -> float:
    """How long all of its epochs take. Of a long run a part is played, and the rest is in proportion."""
    lengths = pipeline.epochs
    if sum(lengths) <= MAX_BATCHES and len(lengths) <= _MAX_EPOCHS:
        return sum(fixed + flowing for fixed, flowing in _Replay(pipeline, lengths).play())
    mean = sum(lengths) / len(lengths)
    count = min(len(lengths), max(2, min(int(MAX_BATCHES / mean), _MAX_EPOCHS)))
    played = min(round(mean), max(MAX_BATCHES // count, _MIN_ROUNDS * pipeline.workers))
    first, *later = (f + flowing * mean / played for f, flowing in _Replay(pipeline, (played,) * count).play())
    return first + (sum(later) / len(later) * (len(lengths) - 1) if later else 0)


class _Scheduler:
    """Shares the cores equally. All that run then advance at one rate, so one clock of progress serves them all."""

    def __init__(self, cores: float, other_load: float) -> None:
        self.now = 0.0
        self._cores, self._demand = cores, other_load
        self._progress = 0.0
        self._order = itertools.count()
        self._sleeping: list[tuple[float, int, Task]] = []
        self._running: list[tuple[float, int, Task, float]] = []

    def wake(self, task: Task, after: float = 0) -> None:
        heapq.heappush(self._sleeping, (self.now + after, next(self._order), task))

    def run(self) -> None:
        sleeping, running = self._sleeping, self._running
        while sleeping or running:
            rate = (self._cores / self._demand) ** _CROWDING if self._demand > self._cores else 1
            finish = self.now + (running[0][0] - self._progress) / rate if running else float("inf")
            if sleeping and sleeping[0][0] <= finish:
                finish, _, task = heapq.heappop(sleeping)
            else:
                _, _, task, cores = heapq.heappop(running)
                self._demand -= cores
            self._progress += (finish - self.now) * rate
            self.now = finish
            self._resume(task)

    def _resume(self, task: Task) -> None:
        for need in task:
            if need is None:
                return
            if need[0] > 0 and need[1] > 0:
                self._demand += need[1]
                heapq.heappush(self._running, (self._progress + need[0], next(self._order), task, need[1]))
                return
            if need[0] > 0:
                self.wake(task, need[0])
                return


@dataclass(eq=False)
class _Worker:
    tickets: deque[int] = field(default_factory=deque)
    outstanding: int = 0
    idle: bool = True
    preparing: float = 0
    task: Task = field(init=False)


class _Replay:
    def __init__(self, pipeline: Pipeline, lengths: tuple[int, ...]) -> None:
        self._pipeline, self._lengths = pipeline, lengths
        self._work, self._step = (_fit(costs, sum(lengths)) for costs in (pipeline.work, pipeline.step))
        self._mean_work = float(pipeline.work.mean())
        self._scheduler = _Scheduler(pipeline.cores, pipeline.other_load)
        # Without worker processes, a background thread works like a single one.
        count = min(pipeline.workers, pipeline.usable_workers or pipeline.workers) or int(pipeline.background)
        self._workers = [_Worker() for _ in range(count)]
        for worker in self._workers:
            worker.task = self._produce(worker)
        self._turns = itertools.cycle(self._workers)
        self._sent: deque[tuple[int, _Worker]] = deque()
        self._starved = False
        self._times: list[tuple[float, float]] = []
        self._trainer = self._train()

    def play(self) -> list[tuple[float, float]]:
        """For each epoch, the seconds that its length does not change, and those that it does."""
        self._scheduler.wake(self._trainer)
        self._scheduler.run()
        return self._times

    def _train(self) -> Task:
        pipeline, clock = self._pipeline, self._scheduler
        for epoch, (first, last) in enumerate(itertools.pairwise([0, *itertools.accumulate(self._lengths)])):
            began, starts = clock.now, pipeline.workers and (epoch == 0 or not pipeline.persistent)
            yield pipeline.opening + (pipeline.launch * pipeline.workers if starts else 0), 0
            preparing = pipeline.refill + (pipeline.start_up if starts else 0)
            for worker in self._workers:
                worker.preparing = preparing
            if not self._workers:
                yield pipeline.refill + (0 if epoch else pipeline.start_up), 0
            fixed = clock.now - began + (preparing if self._workers else 0)
            yield from self._steps_with_workers(first, last) if self._workers else self._steps_alone(first, last)
            flowing = max(clock.now - began - fixed, 0)
            yield 0 if pipeline.persistent else pipeline.shutdown * pipeline.workers, 0
            self._times.append((clock.now - began - flowing, flowing))

    def _steps_alone(self, first: int, last: int) -> Task:
        pipeline = self._pipeline
        for ticket in range(first, last):
            yield self._work[ticket] + pipeline.serial, pipeline.work_cores
            yield from self._take_step(ticket)

    def _steps_with_workers(self, first: int, last: int) -> Task:
        pipeline = self._pipeline
        unsent = iter(range(first, last))
        for ticket in itertools.islice(unsent, pipeline.prefetch * len(self._workers)):
            self._hand_out(ticket)
        received: dict[int, _Worker] = {}
        for wanted in range(first, last):
            while not (wanted in received if pipeline.in_order else received):
                if not self._sent:
                    self._starved = True
                    yield None
                ticket, worker = self._sent.popleft()
                received[ticket] = worker
                if pipeline.workers and not pipeline.background:
                    yield pipeline.receive, 1
                    busy_for = 0 if worker.idle else (len(worker.tickets) + 0.5) * self._mean_work
                    yield min(pipeline.receive_delay, busy_for), 0
            received.pop(wanted if pipeline.in_order else next(iter(received))).outstanding -= 1
            for ticket in itertools.islice(unsent, 1):
                self._hand_out(ticket)
            yield pipeline.serial + (pipeline.freeing if pipeline.workers else 0), 1
            yield from self._take_step(wanted)

    def _take_step(self, ticket: int) -> Task:
        pipeline = self._pipeline
        yield self._step[ticket] * pipeline.step_on_cpu, pipeline.step_cores
        yield self._step[ticket] * (1 - pipeline.step_on_cpu), 0

    def _hand_out(self, ticket: int) -> None:
        worker = next(self._turns)
        while not self._pipeline.in_order and worker.outstanding >= self._pipeline.prefetch:
            worker = next(self._turns)
        worker.outstanding += 1
        worker.tickets.append(ticket)
        if worker.idle:
            worker.idle = False
            self._scheduler.wake(worker.task)

    def _produce(self, worker: _Worker) -> Task:
        pipeline = self._pipeline
        while True:
            while worker.tickets:
                ticket, preparing, worker.preparing = worker.tickets.popleft(), worker.preparing, 0
                yield preparing, min(pipeline.work_cores, 1)
                yield self._work[ticket], pipeline.work_cores
                yield pipeline.send if pipeline.workers else 0, 1
                self._sent.append((ticket, worker))
                if self._starved:
                    self._starved = False
                    self._scheduler.wake(self._trainer)
            worker.idle = True
            yield None


def _fit(costs: RowArray, count: int) -> list[float]:
    """The costs repeated or cut to `count`, with their mean kept."""
    fitted = np.resize(costs, count)
    return (fitted * (costs.mean() / fitted.mean()) if fitted.any() else fitted).tolist()  # type: ignore[no-any-return]
