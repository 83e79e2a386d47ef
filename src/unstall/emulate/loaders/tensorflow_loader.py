"""The loader that reads through tf.data."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from unstall.common.errors import UnstallError
from unstall.emulate.data.formats.records import RECORD_FRAMING_BYTES
from unstall.emulate.loaders.fetching import Fetcher
from unstall.emulate.loaders.shard import Shard, permute


class TensorflowLoader:
    """Reads local TFRecord files with TensorFlow's own reader, and all other files through Python generators."""

    def __init__(self, shard: Shard) -> None:
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")  # TensorFlow reads this when it is imported.
        import tensorflow as tf

        tf.config.set_visible_devices([], "GPU")
        self._tf, self._shard = tf, shard
        self._threads = max(shard.workload.reader.read_threads, 1)
        self._generator_error: UnstallError | None = None

    def epoch(self, number: int) -> Iterator[int]:
        shard = self._shard
        assert shard.files is not None
        is_native = shard.workload.dataset.format == "tfrecord" and shard.files.store.is_local
        batches = self._build_native_pipeline(number) if is_native else self._build_generator_pipeline(number)
        if prefetch := shard.workload.reader.prefetch_size:
            batches = batches.prefetch(prefetch)
        return self._batch_sizes(iter(batches))

    def close(self) -> None:
        """Do nothing, because tf.data's threads end with each epoch."""

    def _batch_sizes(self, batches: Iterator[Any]) -> Iterator[int]:
        try:
            yield from (int(size) for _, size in batches)
        except self._tf.errors.OpError as error:
            if self._generator_error is not None:
                raise self._generator_error from error
            cause = error.message.rpartition("}} ")[2].partition("\n")[0].partition(" [Op:")[0]
            folder = self._shard.workload.dataset.data_folder
            raise UnstallError(f"tf.data cannot read {folder}: {cause}. Generate it again.") from error

    def _build_native_pipeline(self, epoch: int) -> Any:
        tf, shard, files = self._tf, self._shard, self._shard.files or ()
        reader, seed = shard.workload.reader, shard.shuffle_seed(epoch)
        deals_files = len(files) >= shard.rank_count  # Otherwise every rank reads all files, and keeps its records.
        numbers = np.arange(shard.rank, len(files), shard.rank_count) if deals_files else np.arange(len(files))
        if reader.file_shuffle != "off":
            numbers = permute(numbers, len(files), seed)
        paths = tf.data.Dataset.from_tensor_slices([os.fsencode(files[number]) for number in numbers.tolist()])
        records = tf.data.TFRecordDataset(paths, buffer_size=reader.transfer_size, num_parallel_reads=self._threads)
        if not deals_files:
            records = records.shard(shard.rank_count, shard.rank)
        elif len(numbers) * shard.workload.dataset.num_samples_per_file < shard.steps * shard.batch_size:
            records = records.repeat(2)  # A rank that was dealt one file less than the others starts over.
        if reader.sample_shuffle != "off":
            records = records.shuffle(reader.shuffle_size, seed=seed if reader.sample_shuffle == "seed" else None)
        features = {"image": tf.io.FixedLenFeature([], tf.string), "size": tf.io.FixedLenFeature([], tf.int64)}

        def parse(serialised: Any) -> tuple[Any, Any]:
            lengths = tf.cast(tf.strings.length(serialised), tf.int64)
            return tf.io.parse_example(serialised, features)["size"], tf.reduce_sum(lengths + RECORD_FRAMING_BYTES)

        batches = records.batch(shard.batch_size, drop_remainder=True).take(shard.steps)
        return batches.map(tf.autograph.experimental.do_not_convert(parse), max(reader.computation_threads, 1))

    def _build_generator_pipeline(self, epoch: int) -> Any:
        """Interleave one generator for each thread. Each reads a consecutive part of the epoch's steps."""
        tf, shard, threads = self._tf, self._shard, self._threads
        sample = shard.create_dummy_sample()
        batch = np.repeat((np.zeros(0, np.uint8) if sample is None else sample)[None], shard.batch_size, axis=0)

        def generate_batches(thread: int) -> Iterator[tuple[Any, int]]:
            thread = int(thread)  # tf.data passes a NumPy integer.
            steps = range(shard.steps * thread // threads, shard.steps * (thread + 1) // threads)
            try:
                with contextlib.closing(Fetcher(shard, thread, decode=True)) as fetcher:
                    for samples in shard.batches(epoch, steps, keep_files_together=True):
                        yield batch, fetcher.fetch(epoch, samples)
            except UnstallError as error:
                self._generator_error = error
                raise tf.errors.AbortedError(None, None, str(error)) from None

        def thread_dataset(thread: Any) -> Any:
            signature = (tf.TensorSpec(batch.shape, tf.as_dtype(batch.dtype)), tf.TensorSpec((), tf.int64))
            return tf.data.Dataset.from_generator(generate_batches, output_signature=signature, args=(thread,))

        options = tf.data.Options()
        options.threading.private_threadpool_size = threads
        to_dataset = tf.autograph.experimental.do_not_convert(thread_dataset)
        batches = tf.data.Dataset.range(threads).interleave(to_dataset, threads, num_parallel_calls=threads)
        return batches.with_options(options)
