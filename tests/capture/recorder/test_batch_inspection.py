"""Walking through a batch, and counting its samples."""

from collections import UserDict, namedtuple
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from unstall.capture.inspection.batches import BatchWalk, SampleCounter
from unstall.runfile.codes import UNKNOWN, CallFlag

Pair = namedtuple("Pair", "inputs labels")
ones = np.ones


@dataclass(slots=True)
class Slotted:
    pixels: object


BATCHES = {
    "array": lambda n: ones((n, 3)),
    "tuple": lambda n: (ones((n, 3, 8)), ones(n)),
    "list of fields": lambda n: [torch.ones(n, 3), torch.ones(n, dtype=torch.long)],
    "tokens and targets": lambda n: [ones((n, 9)), ones((n, 9))],
    "named tuple": lambda n: Pair(ones((n, 2)), ones((n, 2))),
    "nested": lambda n: {"step": 3, "views": {"left": ones((n, 2)), "right": [ones((n, 2)), ones(n)]}},
    "mapping": lambda n: UserDict(input_ids=ones((n, 7))),
    "strings": lambda n: ["text"] * n,
    "columns of lists": lambda n: {"text": ["a"] * n, "ids": [[1, 2, 3]] * n},
    "records": lambda n: [{"x": ones(3)}] * n,
    "pairs": lambda n: [(ones((3, 4)), 1)] * n,
    "rows": lambda n: [[1, 2]] * n,
    "ragged": lambda n: [ones(length + 1) for length in range(n)],
    "ragged and labels": lambda n: ([ones((length + 1, 4)) for length in range(n)], ones(n)),
    "detection": lambda n: (tuple(ones((3, 4, 4)) for _ in range(n)), tuple({"boxes": ones((2, 4))} for _ in range(n))),
    "single cell": lambda n: SimpleNamespace(var=ones((50, 2)), X=ones((n, 50))),
    "sparse": lambda n: torch.eye(n, 40).to_sparse(),
    "dataclass": lambda n: Slotted(ones((n, 2))),
    "time-major": lambda n: (ones((20, n)), ones(n)),
}


@pytest.mark.parametrize("kind", BATCHES)
def test_counts_by_structure(kind):
    counter = SampleCounter()
    assert counter.survey(BATCHES[kind](6), UNKNOWN, collated=False) == 6
    assert [counter.quick(BATCHES[kind](size)) for size in (6, 2, 1)] == [6, 2, 1]


@pytest.mark.parametrize(
    ("batch", "samples"),
    [(ones((5, 8)), 8), (ones((1, 300)), 8), (ones((90, 4)), 8), (object(), 8), ((ones((6, 3)), ones(6)), 6)],
    ids=["time-major", "packed", "graph nodes", "opaque", "two dropped"],
)
def test_counts_when_eight_items_were_collated(batch, samples):
    assert SampleCounter().survey(batch, 8, collated=True) == samples


@pytest.mark.parametrize("batch", [[ones((3, 4))] * 6, {"values": ones(31), "offsets": ones(7)}])
def test_doubt_is_reported(batch):
    counter = SampleCounter()
    counter.survey(batch, UNKNOWN, collated=False)
    assert counter.flags == CallFlag.GUESSED


def test_a_generator_is_not_consumed_and_a_cycle_ends():
    generator, cycle = (n for n in range(3)), {}
    cycle.update(dict.fromkeys("abcdefgh", cycle))
    assert SampleCounter().survey(generator, UNKNOWN, collated=False) == UNKNOWN
    assert SampleCounter().survey(cycle, UNKNOWN, collated=False) == UNKNOWN
    assert next(generator) == 0


def test_a_scalar_is_one_sample():
    assert SampleCounter().survey(7, UNKNOWN, collated=False) == 1


class Unreadable:
    def __len__(self):
        raise AssertionError("the batch's own code ran")

    shape = X = property(__len__)


def test_a_batch_that_only_its_own_code_could_count_has_the_size_that_the_loader_was_given():
    counter = SampleCounter()
    assert counter.survey(Unreadable(), UNKNOWN, collated=False) == UNKNOWN
    assert (counter.survey(Unreadable(), 5, 8, collated=True), counter.flags) == (5, 0)
    assert (counter.survey(Unreadable(), UNKNOWN, 8, collated=False), counter.flags) == (8, CallFlag.GUESSED)


def test_batches_that_hide_their_size_are_soon_surveyed_only_now_and_then():
    counter = SampleCounter()
    assert [counter.survey(object(), 8, collated=True) for _ in range(32)] == [8] * 32
    assert [counter.survey(ones(6), 8, collated=True) for _ in range(33)] == [*[8] * 31, 6, 6]


def test_a_small_batch_is_believed_only_once_the_batches_have_shown_their_size():
    counter = SampleCounter()
    assert [counter.survey(ones(size), 8, collated=True) for size in (3, 8, 3)] == [8, 8, 3]


def walk_through(batch, **limits):
    walk, labels = BatchWalk(batch, **limits), []
    for part in walk:
        labels.append(part.label)
        if not isinstance(part.value, int):
            walk.enter(part)
    return labels, walk.is_cut


def test_a_walk_goes_level_by_level_and_says_when_it_is_cut():
    batch = {"pair": [Slotted(1), 2], "step": 3}
    labels = ["batch", "batch['pair']", "batch['step']", "batch['pair'][0]", "batch['pair'][1]"]
    assert walk_through(batch) == ([*labels, "batch['pair'][0].pixels"], False)
    assert walk_through(batch, max_parts=4) == (labels[:4], True)
    cycle = []
    cycle.append(cycle)
    assert walk_through(cycle) == (["batch" + "[0]" * depth for depth in range(7)], True)
