"""A slow function in each library, with unstall made to know only version 0.0 of each. It leaves three runs."""

import time

import unstall
from unstall.libraries import find_library

for name in ("anndata", "datasets", "grain", "torchdata", "webdataset"):
    find_library(name).versions = ((0, 0), (0, 0))


def slow(row):
    time.sleep(0.015)
    return row


def read_pipelines():
    import datasets
    import grain
    import webdataset
    from torchdata import nodes

    list(grain.MapDataset.source(range(24)).to_iter_dataset().map(slow).batch(2))
    list(datasets.Dataset.from_dict({"n": range(24)}).to_iterable_dataset().map(slow).iter(2))
    list(nodes.Loader(nodes.Batcher(nodes.Mapper(nodes.IterableWrapper(range(24)), slow), 2)))
    list(webdataset.DataPipeline(lambda: zip(range(24)), webdataset.map(slow), webdataset.batched(2)))


def read_cells(read):
    import anndata
    import numpy as np
    from anndata.experimental import AnnCollection, AnnLoader

    matrix = np.ones((640, 5), np.float32)
    cells = AnnCollection([anndata.AnnData(matrix, layers={"raw": matrix})], convert=slow)
    for batch in AnnLoader(cells, batch_size=16, use_default_converter=False):
        read(batch)


with unstall.record("pipelines"):
    read_pipelines()
with unstall.record("matrix"):
    read_cells(lambda batch: batch.X)
with unstall.record("layer"):
    read_cells(lambda batch: batch.layers["raw"])
