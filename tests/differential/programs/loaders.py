"""DataLoaders and their subclasses, looked at, copied and made to fail."""

import gc
import warnings
import weakref

import observing
import odd_loaders
from torch.utils import data
from torch.utils.data.dataloader import _BaseDataLoaderIter


class Rows(data.Dataset):
    def __init__(self, broken=None):
        self.broken = broken

    def __len__(self):
        return 40

    def __getitem__(self, index):
        if index == self.broken:
            raise ValueError("a broken row")
        if self.broken:
            warnings.warn("an old format", stacklevel=2)
        return index


class TooLong(data.IterableDataset):
    def __len__(self):
        return 2

    def __iter__(self):
        yield from range(4)
        raise ValueError("a broken stream")


class Doubling(data.DataLoader):
    def __iter__(self):
        for batch in super().__iter__():
            yield 2 * batch


class Counting(data.DataLoader):
    def __iter__(self):
        self.inner, self.count = super().__iter__(), 0
        return self

    def __next__(self):
        self.count += 1
        return next(self.inner)


def read_until_it_fails(loader):
    observing.say(len(loader))
    iterator = iter(loader)
    with observing.failing(type(loader.dataset).__name__):
        for batch in iterator:
            observing.say(batch)
    if loader.num_workers:  # the exception has left the iterator in a cycle, where its shutdown would wait for seconds
        iterator._shutdown_workers()


if __name__ == "__main__":
    observing.merge_output()
    odd_loaders.show_epochs(range(80))
    observing.seed_all()
    for kind in (data.DataLoader, Doubling, Counting):
        loader = kind(data.Subset(Rows(), range(30)), 4, shuffle=True)
        observing.say(sorted(vars(loader)))
        observing.copies(kind.__name__, loader)
        observing.say([batch.tolist() for batch in loader])
        observing.iterator(iter(loader))
        observing.copies(f"used_{kind.__name__}", loader)
        observing.copies(f"iterator_of_{kind.__name__}", iter(loader))
    for method in (data.DataLoader.__init__, data.DataLoader.__iter__, Doubling.__iter__, _BaseDataLoaderIter.__next__):
        observing.function(method)
    observing.function(data.Subset.__init__)
    for settings in ({}, {"num_workers": 1, "multiprocessing_context": "fork"}):
        for dataset in (data.ConcatDataset([data.Subset(Rows(broken=17), range(30))]), TooLong()):
            read_until_it_fails(data.DataLoader(dataset, **settings))
    cyclic = Rows()
    cyclic.iterator, reference = iter(data.DataLoader(cyclic)), weakref.ref(cyclic)
    next(cyclic.iterator)
    del cyclic
    gc.collect()
    observing.say("a dataset that holds its iterator", reference())
    observing.random_state()
    list(Doubling(Rows(broken=3)))
