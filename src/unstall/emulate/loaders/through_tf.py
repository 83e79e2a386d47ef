"""Read through tf.data."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from unstall.common.errors import UnstallError
from unstall.emulate import order
from unstall.emulate.loaders.fetching import Fetcher
from unstall.emulate.loaders.share import Share

_FRAMING_BYTES = 16


class Loader:
    """Local TFRecord files go through TensorFlow's own reader, and all others through generators."""

    def __init__(self, share: Share) -> None:
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
        import tensorflow as tf

        tf.config.set_visible_devices([], "GPU")
        self._tf, self._share = tf, share
        self._threads = max(share.workload.reader.read_threads, 1)
        self._error: UnstallError | None = None

    def epoch(self, number: int) -> Iterator[int]:
        """See `share.Loader`."""
        share = self._share
        assert share.files is not None
        is_native = share.workload.dataset.format == "tfrecord" and share.files.store.is_local
        batches = self._records(number) if is_native else self._generated(number)
        if prefetch := share.workload.reader.prefetch_size:
            batches = batches.prefetch(prefetch)
        return self._sizes(iter(batches))

    def close(self) -> None:
        """Its threads end with each epoch."""

    def _sizes(self, batches: Iterator[Any]) -> Iterator[int]:
        try:
            yield from (int(size) for _, size in batches)
        except self._tf.errors.OpError as error:
            cause = error.message.rpartition("}} ")[2].partition("\n")[0].partition(" [Op:")[0]
            folder = self._share.workload.dataset.data_folder
            raise self._error or UnstallError(f"tf.data cannot read {folder}: {cause}. Generate it again.") from error

    def _records(self, epoch: int) -> Any:
        tf, share, files = self._tf, self._share, self._share.files or ()
        reader, seed = share.workload.reader, order.epoch_seed(share.workload, epoch)
        by_file = len(files) >= share.ranks
        numbers = np.arange(share.rank, len(files), share.ranks) if by_file else np.arange(len(files))
        if reader.file_shuffle != "off":
            numbers = order.permuted(numbers, len(files), seed)
        names = tf.data.Dataset.from_tensor_slices([os.fsencode(files[number]) for number in numbers.tolist()])
        records = tf.data.TFRecordDataset(names, buffer_size=reader.transfer_size, num_parallel_reads=self._threads)
        records = records if by_file else records.shard(share.ranks, share.rank)
        steps, batch = share.order().steps, reader.batch(share.split)
        # A rank that was dealt one file less than the others reads on from its first.
        if by_file and len(numbers) * share.workload.dataset.num_samples_per_file < steps * batch:
            records = records.repeat(2)
        if reader.sample_shuffle != "off":
            records = records.shuffle(reader.shuffle_size, seed=seed if reader.sample_shuffle == "seed" else None)
        features = {"image": tf.io.FixedLenFeature([], tf.string), "size": tf.io.FixedLenFeature([], tf.int64)}

        def parse(serialised: Any) -> tuple[Any, Any]:
            lengths = tf.cast(tf.strings.length(serialised), tf.int64)
            return tf.io.parse_example(serialised, features)["size"], tf.reduce_sum(lengths + _FRAMING_BYTES)

        batches = records.batch(batch, drop_remainder=True).take(steps)
        return batches.map(tf.autograph.experimental.do_not_convert(parse), max(reader.computation_threads, 1))

    def _generated(self, epoch: int) -> Any:
        tf, share, threads = self._tf, self._share, self._threads
        samples, stand_in = share.order(keeps_files=True), share.stand_in()
        item = np.zeros(0, np.uint8) if stand_in is None else stand_in
        batch = np.repeat(item[None], share.workload.reader.batch(share.split), axis=0)

        def read_run(thread: int) -> Iterator[tuple[Any, int]]:
            steps = range(samples.steps * int(thread) // threads, samples.steps * (int(thread) + 1) // threads)
            try:
                with contextlib.closing(Fetcher(share, int(thread), decode=True)) as fetcher:
                    yield from ((batch, fetcher.fetch(epoch, some)) for some in samples.batches(epoch, steps))
            except UnstallError as error:
                self._error = error
                raise tf.errors.AbortedError(None, None, str(error)) from None

        def run_of(thread: Any) -> Any:
            signature = (tf.TensorSpec(batch.shape, tf.as_dtype(batch.dtype)), tf.TensorSpec((), tf.int64))
            return tf.data.Dataset.from_generator(read_run, output_signature=signature, args=(thread,))

        runs = tf.autograph.experimental.do_not_convert(run_of)
        options = tf.data.Options()
        options.threading.private_threadpool_size = threads
        return (
            tf.data.Dataset.range(threads).interleave(runs, threads, num_parallel_calls=threads).with_options(options)
        )
