"""Each finding in words: what happened, and what to do about it."""

from __future__ import annotations

import math
from collections.abc import Callable
from types import SimpleNamespace as Facts

from unstall.analysis.findings.subject import Fault
from unstall.analysis.result import Loader
from unstall.analysis.stages.naming import display_name
from unstall.common.units import count, duration, number, percent, ratio, size

Words = tuple[str, str]
_WORDS: dict[str, Callable[[Facts], Words]] = {}


# The usual remedies name torch's settings.
_REMEDIES = {
    ("grain", "worker-restart"): "Keep one iterator over all epochs: repeat() before mp_prefetch, and count the steps.",
    ("grain", "slow-outliers"): "Find the slow items and prepare them ahead, or raise per_worker_buffer_size.",
    ("torchdata", "worker-restart"): "Keep one iterator over all epochs, or use method='thread'.",
    ("torchdata", "slow-outliers"): "Pass in_order=False to the ParallelMapper, or prepare the slow items ahead.",
}


def of(fault: Fault, loader: Loader, library: str | None) -> Words:
    """The message and the remedy."""
    stage = fault.stage.name if fault.stage else None
    culprit = display_name(fault.culprit) if fault.culprit else None
    facts = Facts(**fault.evidence, stage=stage, culprit=culprit, loader=loader, library=library)
    message, remedy = _WORDS[fault.code](facts)
    return message, _REMEDIES.get((library or "", fault.code), remedy)


def _words(function: Callable[[Facts], Words]) -> Callable[[Facts], Words]:
    _WORDS[function.__name__[1:].replace("_", "-")] = function
    return function


@_words
def _slow_stage(f: Facts) -> Words:
    within = f", mostly in {f.detail}" if f.detail else ""
    how = (
        f"Find what {f.stage} waits for on that line, and wait less often."
        if f.blocked_share > 0.5
        else f"Give {f.stage} less to do (crop or shrink before it, skip what is thrown away later), do it once and "
        "store the result, or move it to the accelerator."
    )
    return (
        f"{f.stage} is {percent(f.share)} of the work of making a batch ({duration(f.seconds_per_batch)}){within}.",
        f"{how} The gain is for making it twice as fast.",
    )


@_words
def _slow_collate(f: Facts) -> Words:
    return (
        f"Collating is {percent(f.share)} of the work of making a batch; {f.stage} takes "
        f"{duration(f.seconds_per_batch)}.",
        "Build the batch in one call, as with torch.from_numpy(np.stack(rows)) or pad_sequence, and not element by "
        "element; tokenise ahead of training. The gain is for making it twice as fast.",
    )


@_words
def _per_item_overhead(f: Facts) -> Words:
    how = (
        "Yield whole batches from the dataset, and pass batch_size=None."
        if f.iterable
        else "Index once for each batch: DataLoader(data, batch_size=None, sampler=BatchSampler(RandomSampler(data), "
        f"{f.items_per_batch}, drop_last=False)), with a __getitem__ that takes a list of indices."
    )
    return (
        f"Each batch is put together from {number(f.items_per_batch)} items, one by one. At "
        f"{duration(f.seconds_per_item)} an item, that is call overhead more than work.",
        how,
    )


@_words
def _slow_outliers(f: Facts) -> Words:
    where = f" in {f.stage}" if f.stage else ""
    overtake = (
        "Pass in_order=False to the DataLoader, so that ready batches overtake a slow one; the order then varies. Or"
    )
    return (
        f"{f.slow_batches} of {number(f.batches)} batches took {duration(f.slow_seconds)} on average{where}, against "
        f"the usual {duration(f.usual_seconds)}. Batches come in order, so all the others queue behind a slow one.",
        f"{overtake if f.overtaking_helps else 'Best'} find the slow items and prepare them ahead, or raise "
        "prefetch_factor.",
    )


@_words
def _too_few_workers(f: Facts) -> Words:
    room = "it mostly waits, which needs no core" if f.blocked_share > 0.5 else f"there are {f.cores:g} cores to use"
    if f.num_workers:
        now = f"Only {count(f.num_workers, 'worker')} load{'s' * (f.num_workers == 1)} the data"
    elif any(node.threads for node in f.loader.graph):
        now = "The data is loaded on threads of the training process"
    else:
        now = "The training loop loads the data itself"
    how = f"Set num_workers={f.advised}." + " Each worker must read its own part of the stream." * bool(f.iterable)
    if f.library == "grain":
        how = (
            f"End the pipeline with mp_prefetch(grain.MultiprocessingOptions(num_workers={f.advised})), or give a "
            f"DataLoader worker_count={f.advised}."
        )
    elif f.num_workers is None and f.library == "torchdata":
        how = f"Run {f.stage or 'the slow step'} in a ParallelMapper with num_workers={f.advised}."
    elif f.num_workers is None:
        how = (
            f"Make the batches in {count(f.advised, 'worker process', 'worker processes')}, as a torch DataLoader does."
        )
    return f"{now}, and {room}.", how


@_words
def _idle_workers(f: Facts) -> Words:
    shown = ", ".join(map(str, f.batches_by_worker[:16])) + ", ..." * (f.num_workers > 16)
    return (
        f"Some of the {f.num_workers} workers have little or nothing to do: they made {shown} batches.",
        f"Split the data into shards of like size, a multiple of {f.num_workers} for each rank.",
    )


@_words
def _worker_restart(f: Facts) -> Words:
    what = f", and run {f.stage} again" if f.stage else ""
    if f.loaders > 1:
        return (
            f"Each of {f.loaders:,} loaders starts workers of its own{what}: {count(f.restarts, 'restart')} of "
            f"{duration(f.seconds_each)}.",
            "Use one DataLoader with persistent_workers=True for all the parts, as with a ConcatDataset and a sampler.",
        )
    return (
        f"The workers start anew for each epoch{what}: {count(f.restarts, 'restart')} of {duration(f.seconds_each)}.",
        "Build the DataLoader once, outside the epoch loop."
        if f.rebuilt
        else "Pass persistent_workers=True, and build the DataLoader once, outside the epoch loop.",
    )


@_words
def _dataset_copied(f: Facts) -> Words:
    return (
        f"The dataset is pickled to each worker: {size(f.pickled_bytes)}, and {duration(f.seconds_each)} for each of "
        f"{count(f.workers_started, 'start')}.",
        "Keep only paths in the dataset and open the data in each worker, as with np.load(path, mmap_mode='r'). Or "
        "hold it in a tensor with share_memory_().",
    )


@_words
def _epoch_boundary_stall(f: Facts) -> Words:
    where = f", mostly in {f.stage}" if f.stage else ""
    return (
        f"The loop waits {duration(f.seconds_each)} at the start of each epoch{where}, {count(f.boundaries, 'time')}.",
        "Do that preparation once, or keep one iterator over all epochs (an endless sampler or stream, cut with "
        "itertools.islice), so that the next epoch is loaded while this one ends.",
    )


@_words
def _heavy_hand_off(f: Facts) -> Words:
    if 2 * f.piped_bytes > f.batch_bytes:
        how = (
            "Return torch tensors, which go through shared memory; arrays, lists and images are pickled through a pipe."
        )
    elif 2 * f.wide_bytes > f.batch_bytes:
        how = "Return narrower types, such as uint8 pixels, and convert on the accelerator: batch.to(device).float()."
    else:
        how = "Crop or shrink in the workers, or send the data encoded and decode it on the accelerator."
    return (
        f"Each batch is {size(f.batch_bytes)}, and moving it from worker to trainer takes "
        f"{duration(f.seconds_per_batch)}.",
        f"{how} The gain is for a quarter of the cost.",
    )


@_words
def _many_small_tensors(f: Facts) -> Words:
    return (
        f"Each batch leaves its worker as {number(f.tensors)} tensors of about {size(f.bytes_each)}. Each needs a "
        f"shared-memory file of its own, and together they take {duration(f.seconds_per_batch)}.",
        "In the collate function, torch.cat them into a few tensors and return the lengths; torch.split them in the "
        "trainer. Or return the small ones as NumPy arrays.",
    )


@_words
def _shared_memory_pressure(f: Facts) -> Words:
    return (
        f"Up to {f.batches_held} batches are in shared memory at once, {size(f.needed_bytes)}, and /dev/shm had "
        f"{size(f.free_bytes)} free. When it is full, a worker dies with a bus error or the loader hangs.",
        f"Enlarge /dev/shm (docker run --shm-size={math.ceil(2 * f.needed_bytes / 2**30)}g, or an emptyDir with "
        "medium: Memory in Kubernetes), or lower num_workers, prefetch_factor or the batch's size.",
    )


@_words
def _gil_contention(f: Facts) -> Words:
    who, held = f.stage or "The loader", percent(f.held_share)
    message = {
        "trainer": f"{who} runs in a thread of the trainer and holds the GIL {held} of its time, so the step waits up "
        "to 5 ms after each of its native calls.",
        "pool": f"{who} runs in several threads, but the GIL is held {held} of the time, so they take turns.",
        "loader": f"{f.culprit} runs in another thread and holds the GIL {held} of the time, so the loader waits up to "
        "5 ms after each of its native calls.",
    }[f.against]
    how = "Do that work in another process, as the DataLoader's num_workers does, or in a library that frees the GIL."
    return message, how


@_words
def _gc_pauses(f: Facts) -> Words:
    where = "the workers" if 2 * f.in_workers > f.pauses else "the trainer"
    return (
        f"The garbage collector stopped {where} {f.pauses} times, for {duration(f.seconds)} in all and up to "
        f"{duration(f.longest_seconds)}" + (f", mostly in {f.stage}." if f.stage else "."),
        "Take out any gc.collect() in the loop or the dataset. "
        "Call gc.freeze() once the data is loaded, and gc.set_threshold(100_000). Keep large data in arrays, not "
        "lists.",
    )


@_words
def _thread_oversubscription(f: Facts) -> Words:
    return (
        f"Each of {count(f.num_workers, 'worker')} runs {f.threads_each} busy threads, on {f.cores:g} cores in all. "
        f"They spend {percent(f.queued_share)} of their time waiting for one.",
        "Set OMP_NUM_THREADS=1, OPENBLAS_NUM_THREADS=1 and MKL_NUM_THREADS=1 before NumPy is imported, or limit the "
        "pools in worker_init_fn: threadpoolctl.threadpool_limits(1), cv2.setNumThreads(0).",
    )


@_words
def _workers_pinned(f: Facts) -> Words:
    return (
        f"The {count(f.num_workers, 'worker')} may use only {len(f.allowed)} of the {f.cores} cores, and spend "
        f"{percent(f.queued_share)} of their time waiting for one.",
        "Call os.sched_setaffinity(0, range(os.cpu_count())) in worker_init_fn. The usual causes are OMP_PROC_BIND, "
        "KMP_AFFINITY and a launcher's binding.",
    )


@_words
def _cpu_quota(f: Facts) -> Words:
    return (
        f"The program sees {f.cores} cores, but its control group allows {f.quota_cores:g}. It was throttled in "
        f"{percent(f.throttled_share)} of the periods.",
        "Raise the limit: docker run --cpus, resources.limits.cpu in Kubernetes, or CPUQuota in systemd. More workers "
        "will not help until then.",
    )


@_words
def _storage_latency(f: Facts) -> Words:
    cause = "for reads" if f.reads_seen else "on something that unstall cannot see, such as a remote store or a lock"
    each = f" A read of {size(round(f.request_bytes))} takes {duration(f.read_seconds)}." if f.request_bytes else ""
    return (
        f"{percent(f.blocked_share)} of making a batch is waiting {cause}: {duration(f.seconds_per_sample)} a "
        f"sample in {f.stage}, one after another.{each}",
        f"Fetch several items at once, with a ThreadPoolExecutor{' in __getitems__' * f.indexed}; or pack them into "
        "large shards, or copy them to a local disk. The gain is for four at once.",
    )


@_words
def _reopened_files(f: Facts) -> Words:
    what = f.file if f.files == 1 else f"{f.file} and other files"
    cost = f"; opening and closing are {percent(f.opening_share)} of the loading time" if f.opening_share else ""
    return (
        f"{f.stage} opens {what} {count(f.opens, 'time') if f.opens else 'again and again'}{cost}.",
        "Open each file once in each worker, on first use or in worker_init_fn, and keep the handle.",
    )


@_words
def _read_amplification(f: Facts) -> Words:
    passes = (
        f" An epoch reads the files {number(f.passes_per_epoch)} times over." if (f.passes_per_epoch or 0) >= 2 else ""
    )
    return (
        f"For each batch of {size(f.batch_bytes)}, {f.stage} reads {size(f.read_bytes)}.{passes}",
        "Store the data in the unit in which it is read: chunks of one sample, at the size that is used. Or read "
        "whole chunks in order, and shuffle them in a buffer.",
    )


@_words
def _page_cache_illusion(f: Facts) -> Words:
    return (
        f"The first epoch read from storage and was {ratio(f.cold_slowdown)} as slow as the later ones, which came "
        "from the page cache. A dataset that does not fit in memory will always be as slow as the first."
        if f.cold_slowdown
        else f"This run read from the page cache, but its files are {size(f.stored_bytes)} and memory is "
        f"{size(f.memory_bytes)}. A whole epoch must come from storage, whose speed this run does not show.",
        "Plan with the cold speed. To measure it, use unstall bench --cold --data PATH.",
    )


@_words
def _copy_on_write_growth(f: Facts) -> Words:
    return (
        f"Each of {count(f.num_workers, 'worker')} has copied {size(f.bytes_each)} of the trainer's memory. Reading a "
        "Python object changes its reference count, so every page that a worker touches becomes its own.",
        "Keep the dataset's index in one NumPy array (strings as np.bytes_), Arrow table or tensor, and not in "
        "lists or dicts of Python objects. Call gc.freeze() before the workers start.",
    )


@_words
def _memory_growth(f: Facts) -> Words:
    full = (
        "This run does not show how far that would go."
        if f.seconds_left is None
        else f"At its rate, the program reaches {size(f.memory_bytes)} in about {duration(f.seconds_left)}."
    )
    return (
        f"The {f.process}'s memory rose by {size(f.bytes)} over {duration(f.seconds)} and had not levelled off. {full}",
        "Look for a cache or a list that keeps samples, and bound it."
        + " In the loop, keep loss.item() and not the loss, its graph or the batch." * (f.process == "trainer"),
    )


@_words
def _duplicate_samples(f: Facts) -> Words:
    who = " and ".join(["workers"] * ((f.streams or 0) > 1) + ["ranks"] * (f.ranks > 1)) or "processes"
    if f.streams is None and f.ranks > 1:
        how = "Give each rank its own part: sampler=DistributedSampler(dataset), and call sampler.set_epoch(epoch)."
    else:
        how = (
            "In __iter__, give each worker its own part: info = torch.utils.data.get_worker_info(), and then "
            "shards[info.id::info.num_workers]." + " Split by rank first." * (f.ranks > 1)
        )
    return (
        f"{percent(f.duplicate_share)} of the samples are copies: several {who} deliver the same ones in one epoch.",
        how,
    )


@_words
def _duplicate_randomness(f: Facts) -> Words:
    where = " and ".join([f"in {f.workers} workers"] * (f.workers > 1) + ["in each epoch"] * f.across_epochs)
    how = (
        "Do not seed it in worker_init_fn or in the dataset: torch gives it a new seed for each worker and epoch."
        if f.generator in ("random", "torch", "numpy.random")
        else "Make it anew in worker_init_fn, with the seed torch.utils.data.get_worker_info().seed, which differs by "
        "worker and epoch."
    )
    return f"{f.generator} gives the same random numbers {where}, so the augmentations repeat.", how


@_words
def _padding_waste(f: Facts) -> Words:
    first = (
        f"Pad to each batch's longest sequence, and not to {f.fixed_width}. Then batch" if f.fixed_width else "Batch"
    )
    return (
        f"{percent(f.padding_share)} of the positions in the batches are padding.",
        f"{first} sequences of like length together, with a batch_sampler that sorts them, or pack several into a row.",
    )


@_words
def _straggler_rank(f: Facts) -> Words:
    where = f", mostly in {f.stage}" if f.stage else ""
    return (
        f"Rank {f.loader.rank} on {f.host} waits {duration(f.wait_seconds)} for its data{where}, and the others "
        f"{duration(f.others_wait_seconds)}. They lose {duration(f.others_held_up_seconds)} in collectives, waiting "
        "for it.",
        "Deal the samples out so that each rank has the same amount to load: shuffle before splitting, or take every "
        "n-th. If the data is even, look at that host's storage and cores.",
    )
