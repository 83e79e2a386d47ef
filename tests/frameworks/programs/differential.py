"""A pipeline of each library: read, looked at, copied, and made to fail in the script's own function."""

import sys

import numpy as np
import observing


def augment(row):
    if row == BROKEN[0]:
        raise ValueError("a broken row")
    return np.full(3, row + np.random.randint(100))


def augment_record(record):
    return {"n": augment(record["n"])}


BROKEN = [None]


def with_grain():
    import grain

    rows = grain.MapDataset.source(range(24)).shuffle(seed=1).map(augment)
    yield rows.to_iter_dataset(grain.ReadOptions(0, 0)).batch(4)


def with_datasets():
    import datasets

    datasets.disable_progress_bars()
    table = datasets.Dataset.from_dict({"n": list(range(24))})
    yield table.to_iterable_dataset().map(augment_record).shuffle(seed=0, buffer_size=4).batch(4)
    observing.say(datasets.fingerprint.Hasher.hash(augment), table.map(lambda row: row)._fingerprint)


def with_torchdata():
    from torchdata import nodes
    from torchdata.stateful_dataloader import StatefulDataLoader

    yield nodes.Loader(nodes.Batcher(nodes.Mapper(nodes.IterableWrapper(range(24)), augment), 4))
    yield StatefulDataLoader(range(24), None, collate_fn=augment)
    yield nodes.Loader(nodes.ParallelMapper(nodes.IterableWrapper(range(24)), augment, num_workers=1))


def with_webdataset():
    import webdataset

    yield webdataset.DataPipeline(webdataset.MockDataset(5, 8), webdataset.map(augment))


def with_accelerate():
    import accelerate.data_loader
    from torch.utils.data import DataLoader

    yield accelerate.data_loader.DataLoaderShard(range(24), batch_size=None, collate_fn=augment)
    yield accelerate.data_loader.prepare_data_loader(DataLoader(range(24), 4, shuffle=True))


def with_torchvision():
    import torch
    from torch.utils.data import DataLoader
    from torchvision import transforms
    from torchvision.transforms import v2

    for module in (transforms, v2):
        observing.function(module.Compose.__init__)
        yield DataLoader(range(24), None, collate_fn=module.Compose([augment, torch.as_tensor]))

        def showing(graph, inputs):
            observing.say("graph", len(graph.graph.nodes))
            return graph.forward

        whole = torch.compile(module.Compose([torch.sin, torch.cos]), fullgraph=True, backend=showing)
        observing.say(sum(DataLoader([torch.ones(2)] * 50, None, collate_fn=whole)))


def with_anndata():
    import anndata
    from anndata.experimental import AnnCollection

    cells = anndata.AnnData(np.arange(48, dtype=np.float32).reshape(24, 2))
    observing.function(cells.chunked_X.__func__)
    observing.iterator(cells.chunked_X(4))
    observing.say([view.X.sum() for view, _ in AnnCollection([cells]).iterate_axis(4, shuffle=True)])
    yield from ()


observing.merge_output()
for library in sys.argv[1:]:
    observing.seed_all()
    for number, pipeline in enumerate(globals()[f"with_{library}"]()):
        observing.seed_all()
        observing.function(type(pipeline).__iter__)
        if (library, number) != ("torchdata", 2):  # a thread that reads ahead would draw an uncertain number of times
            observing.copies(f"{library}_{number}", pipeline, same_bytes=library != "datasets")
        observing.seed_all()
        observing.say(list(pipeline))
        observing.random_state()
        BROKEN[0] = 5
        with observing.failing(library):
            list(pipeline)
        BROKEN[0] = None
        observing.iterator(iter(pipeline))
