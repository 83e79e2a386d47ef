"""Workloads that name TensorFlow's loader."""

import contextlib
from dataclasses import replace
from pathlib import Path

import pytest
from emulating import emulate_in_process

import unstall
from unstall.common.errors import UnstallError
from unstall.emulate.config.workload import Dataset, Reader, Workload
from unstall.emulate.data import generation
from unstall.emulate.data.listing import find_files
from unstall.emulate.loaders import create_loader
from unstall.emulate.loaders.shard import Shard
from unstall.emulate.ranks import Ranks


def generated(folder, format, files, **reader):
    dataset = Dataset(data_folder=str(folder), format=format, num_files_train=files, num_samples_per_file=6)
    workload = Workload(dataset=replace(dataset, record_length_bytes=400), reader=Reader(batch_size=2, **reader))
    generation.generate_dataset(workload, Ranks(), lambda *_: None, print)
    return workload, find_files(workload, "train")


def epoch(workload, files, rank=0, ranks=1):
    with contextlib.closing(create_loader(Shard(workload, "train", files, rank, ranks))) as loader:
        return list(loader.epoch(1))


@pytest.mark.parametrize(("files", "ranks"), [(4, 2), (5, 2), (1, 3)])
def test_every_rank_gets_its_steps_of_whole_records(tmp_path, files, ranks):
    workload, paths = generated(tmp_path, "tfrecord", files, read_threads=2, file_shuffle="seed", sample_shuffle="seed")
    batch_bytes = Path(paths[0]).stat().st_size // 3
    for rank in range(ranks):
        assert epoch(workload, paths, rank, ranks) == [batch_bytes] * (files * 3 // ranks)


def test_other_formats_open_each_file_once(tmp_path):
    workload, paths = generated(tmp_path, "npy", 4, read_threads=2, sample_shuffle="seed")
    sizes = epoch(workload, paths)
    assert (len(sizes), sum(sizes)) == (12, sum(Path(path).stat().st_size for path in paths))


@pytest.mark.parametrize("format", ["tfrecord", "npy"])
def test_a_damaged_file_is_a_clear_error(tmp_path, format):
    workload, paths = generated(tmp_path, format, 2)
    Path(paths[1]).write_bytes(b"not a dataset" * 10)
    with pytest.raises(UnstallError, match=tmp_path.name):
        epoch(workload, paths)


def test_the_command_reads_through_tf_data(tmp_path):
    emulate_in_process(tmp_path, framework="tensorflow", reader__data_loader="tensorflow", dataset__format="tfrecord")
    [loader] = unstall.load(tmp_path / "out").loaders
    assert (loader.role, loader.samples) == ("train", 64)
    assert "parallel_map" in [node.name for node in loader.graph]
