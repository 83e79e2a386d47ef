"""The numbers that stand in a run's binary rows. They are stored on disk: add to them, never renumber.

They are plain integers because they are written for every batch, where an enum lookup would show.
"""

UNKNOWN = -1


class Call:
    """What a row of the `calls` table timed."""

    OPENED = 0  # iter()
    BATCH = 1  # a next() that gave a batch
    EXHAUSTED = 2  # a next() that ended the epoch
    FAILED = 3  # a call that raised
    RELEASED = 4  # the program dropped an unfinished iterator
    RELAYED = 5  # the trainer took a batch from the thread that drains the loader
    FREED = 6  # the assignment after next(), which let go of the batch before
    READ = 7  # the step read the data of a batch that was a lazy view


class Seen:
    """Flags on a row of the `calls` table. All but OFF_MAIN, GUESSED and UNTIMED are set on probed rows only."""

    PROBED = 1
    GRAPH = 2  # this thread built an autograd graph since the epoch's last probe
    NO_GRAD = 4
    OFF_MAIN = 8
    MAIN_RAN = 16  # the main thread used the CPU since the epoch's last probe
    GUESSED = 32  # the batch's structure allowed more than one count
    UNTIMED = 64  # the loop may have waited for this batch's data elsewhere, where that could not be timed


class Weight:
    """What the nanoseconds in a row of the `weights` table stand for."""

    # Sampled: an estimate of time spent at one stack.
    CPU = 0
    BLOCKED = 1
    HELPER_WAIT = 2  # the producing thread waited for other threads
    HELPER_CPU = 3  # where those ran meanwhile, as proportions
    HELPER_BLOCKED = 4
    # Metered: totals of the producing thread, with no stack.
    TOTAL_WALL = 5
    TOTAL_CPU = 6
    TOTAL_QUEUED = 7  # runnable, but without a core
    TOTAL_HAND_OFF = 8  # CPU time of a worker's threads that send batches
    # Traced: exact timings of a few items, used as proportions.
    TRACED_OWN = 9
    TRACED_TAIL = 10  # time at `stack` that CPU samples show at `landing`
    TRACED_BLOCKED = 11
    # Metered too: the part of TOTAL_QUEUED that followed a wake-up, and so belongs where the thread blocks.
    TOTAL_WAKING = 12
    # Timed: one pause of the garbage collector, which ended at the row's time. It has no source and no stack.
    COLLECTING = 13
    # Sampled: another thread, which the producing one does not wait for, ran here and kept the GIL from it.
    RIVAL = 14
    # Timed: a fixed piece of work on the producing thread, between two calls. It has no stack, and may have no source.
    YARDSTICK = 15
    # Seen: a thread has been at this stack since before the last flush, without finishing a call. It has no weight.
    STUCK = 16


class Device:
    """What a row of the `device` table measured."""

    LOST = 0  # the stream's time between the start and the end of the call that began at the row's time
    COPY = 1  # one step's copies from pageable memory to the device
    PINNED_COPY = 2  # the same, from pinned memory
    PINNED = 3  # the bytes that the process has pinned
