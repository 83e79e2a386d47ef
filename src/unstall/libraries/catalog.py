"""One record for each library that unstall knows. To support another loader library, add its record here."""

from __future__ import annotations

from unstall.libraries.library import Library, LoaderClass

LIBRARIES = [
    # Loaders.
    Library(
        name="torch",
        adapters={"torch.utils.data.dataloader": "torch"},
        versions=((2, 0), (2, 14)),
        replaces_generators=True,
        array_classes=("Tensor",),
        has_cheap_sizes=True,
        plumbing_modules=(
            "torch.utils.data.dataloader",
            "torch.utils.data._utils.fetch",
            "torch.utils.data._utils.worker",
            "torch.autograd.profiler",
            "torch._ops",
        ),
        collate_modules=("torch.utils.data._utils.collate",),
        dispatch_modules=("torch.utils.data._utils.fetch", "torch.utils.data.dataset"),
        container_modules=("torch.utils.data",),
        reading_modules=("torch.serialization",),
        has_transforms=False,
        worker_functions=("_worker_loop",),
        worker_startup_functions=("_worker_loop",),
        worker_control_functions=("_get_data", "_get_iterator", "_shutdown_workers", "_pin_memory_loop"),
        keeps_own_settings=True,
    ),
    Library(
        name="torchdata",
        adapters={"torchdata.nodes": "torchdata"},
        versions=((0, 11), (0, 11)),
        plumbing_modules=("torchdata.stateful_dataloader",),
        worker_functions=("_worker_loop", "_apply_udf"),
        worker_startup_functions=("_worker_loop",),
        worker_control_functions=("_get_data", "_get_iterator", "_shutdown_workers", "_pin_memory_loop"),
        worker_control_modules=("torchdata.nodes",),
        worker_wait_modules=("torchdata.nodes",),
        has_own_workers=True,
        remedies={
            "worker-restart": "Keep one iterator over all epochs, or use method='thread'.",
            "slow-outliers": "Pass in_order=False to the ParallelMapper, or prepare the slow items ahead.",
        },
        remedy_without_workers="Run {stage} in a ParallelMapper with num_workers={workers}.",
    ),
    Library(
        name="grain",
        adapters={"grain": "grain"},
        versions=((0, 2, 18), (0, 2, 19)),
        replaces_generators=True,
        array_classes=("SharedMemoryArrayMetadata",),
        has_cheap_sizes=True,
        worker_functions=("_put_dataset_elements_in_buffer",),
        worker_startup_functions=("_put_dataset_elements_in_buffer",),
        worker_control_modules=(
            "grain._src.python.dataset.transformations.prefetch",
            "grain._src.python.dataset.transformations.process_",
        ),
        worker_wait_modules=("grain.",),
        round_robin_operation="mp_prefetch",
        order_keeping_operations=("map", "map_with_index", "random_map", "thread_prefetch"),
        has_own_workers=True,
        keeps_own_settings=True,
        setting_names={"num_workers": "worker_count"},
        remedies={
            "too-few-workers": (
                "End the pipeline with mp_prefetch(grain.MultiprocessingOptions(num_workers={workers})), or give a "
                "DataLoader worker_count={workers}."
            ),
            "worker-restart": "Keep one iterator over all epochs: repeat() before mp_prefetch, and count the steps.",
            "slow-outliers": "Find the slow items and prepare them ahead, or raise per_worker_buffer_size.",
        },
    ),
    Library(
        name="tensorflow",
        adapters={"tensorflow": "tensorflow"},
        versions=((2, 16), (2, 22)),
        replaces_generators=True,
        array_classes=("EagerTensor",),
        has_cheap_sizes=True,
        runs_natively=True,
    ),
    Library(name="datasets", adapters={"datasets": "datasets"}, versions=((4, 0), (5, 2)), replaces_generators=True),
    Library(name="webdataset", adapters={"webdataset": "webdataset"}, versions=((1, 0), (1, 0))),
    Library(
        name="anndata",
        adapters={"anndata": "anndata"},
        versions=((0, 11), (0, 12)),
        has_cheap_sizes=True,
        lazy_batch_field="_is_view",
        lazy_read_functions=(".X", "MapObsView.__getitem__"),
    ),
    # Wrappers around a DataLoader. They read one batch ahead, so the wrapper is what the loop waits for.
    Library(
        name="accelerate",
        loaders=(
            LoaderClass(module="accelerate.data_loader", name="DataLoaderShard"),
            LoaderClass(module="accelerate.data_loader", name="DataLoaderDispatcher", keeps_batches=False),
            LoaderClass(module="accelerate.data_loader", name="SkipDataLoader"),
        ),
    ),
    Library(
        name="timm",
        loaders=(
            LoaderClass(module="timm.data.loader", name="PrefetchLoader"),
            LoaderClass(module="timm.data.naflex_loader", name="NaFlexPrefetchLoader"),
        ),
    ),
    # Libraries that a pipeline passes through.
    Library(
        name="torchvision",
        adapters={
            "torchvision.transforms.transforms": "torchvision",
            "torchvision.transforms.v2._container": "torchvision",
        },
        versions=((0, 15), (0, 29)),
    ),
    Library(name="dill", adapters={"dill._dill": "dill"}),
    Library(name="tqdm", only_passes_batches=True),
    # Arrays, tables and images. JAX has no loader, so its users often write generators.
    Library(
        name="jax",
        adapters={"jax": "generators"},
        array_classes=("Array",),
        has_cheap_sizes=True,
        has_transforms=False,
    ),
    Library(name="jaxlib", array_classes=("ArrayImpl",), has_cheap_sizes=True),
    Library(
        name="numpy",
        array_classes=("ndarray", "generic"),
        has_cheap_sizes=True,
        reading_modules=("numpy.lib.npyio", "numpy.lib._npyio", "numpy.lib.format"),
        has_transforms=False,
    ),
    Library(name="pandas", has_cheap_sizes=True, reading_modules=("pandas.io",)),
    Library(name="PIL", has_cheap_sizes=True, has_transforms=False),
    *(Library(name=name, has_cheap_sizes=True) for name in ("cupy", "mlx", "scipy", "tensordict", "xarray")),
    # File formats and clients of remote storage.
    *(Library(name=name, has_cheap_sizes=True, is_reader=True) for name in ("h5py", "pyarrow")),
    *(Library(name=name, is_reader=True) for name in ("lmdb", "netCDF4", "safetensors", "soundfile", "tables", "zarr")),
    *(Library(name=name, is_reader=True) for name in ("botocore", "fsspec", "gcsfs", "s3fs")),
    *(Library(name=name, is_reader=True) for name in ("aiohttp", "httpx", "requests", "urllib3")),
]
