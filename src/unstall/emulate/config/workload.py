"""An emulated workload. The fields are the keys of a workload file, with DLIO's names and defaults.

Each field's type states the values that a file may give it. The upper limits lie far above real use.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Annotated, Literal

from msgspec import Meta

MAX_SAMPLE_BYTES = 1 << 40
MAX_SECONDS = 10**6

Split = Literal["train", "valid"]
Shuffle = Literal["off", "seed", "random"]
Format = Literal[
    "npz", "npy", "hdf5", "jpeg", "png", "csv", "tfrecord", "indexed_binary", "mmap_indexed_binary", "synthetic",
    "parquet",
]  # fmt: skip
Datatype = Literal["int8", "uint8", "fp16", "bf16", "fp32", "fp64"]
ElementType = Literal[
    "uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64", "float16", "float32", "float64", "bool"
]

Count = Annotated[int, Meta(ge=0, le=10**12)]
PositiveCount = Annotated[int, Meta(ge=1, le=10**12)]
CountOrUnset = Annotated[int, Meta(ge=-1, le=10**12)]
Seconds = Annotated[float, Meta(ge=0, le=MAX_SECONDS)]
Fraction = Annotated[float, Meta(ge=0, le=1)]
Threads = Annotated[int, Meta(ge=0, le=4096)]
Seed = Annotated[int, Meta(ge=0, le=2**32 - 1)]
ModelSize = Annotated[int, Meta(ge=1, le=10**8)]
TensorBytes = Annotated[int, Meta(ge=0, le=1 << 50)]
BufferBytes = Annotated[int, Meta(ge=0, le=MAX_SAMPLE_BYTES)]
Dimension = Annotated[int, Meta(ge=1, le=MAX_SAMPLE_BYTES)]
FileCount = Annotated[int, Meta(ge=0, le=10**10)]
FolderCount = Annotated[int, Meta(ge=0, le=10**7)]
CheckpointCount = Annotated[int, Meta(ge=-1, le=10**6)]


@dataclass(frozen=True, kw_only=True)
class Time:
    """A distribution of seconds, drawn afresh for each use. A normal one without `stdev` is a constant."""

    type: Literal["normal", "uniform", "gamma", "exponential", "poisson"] = "normal"
    mean: Seconds = 0
    stdev: Seconds = 0
    min: Seconds = 0
    max: Seconds = 0
    shape: Annotated[float, Meta(ge=0, le=10**12)] = 0
    scale: Seconds = 0
    lam: Seconds = 0

    @property
    def expected(self) -> float:
        """Return the mean of the distribution."""
        means = {"normal": self.mean, "uniform": (self.min + self.max) / 2, "gamma": self.shape * self.scale}
        return {**means, "exponential": self.scale, "poisson": self.lam}[self.type]

    @property
    def is_zero(self) -> bool:
        """Return whether every draw is zero."""
        return not self.expected and not self.stdev


@dataclass(frozen=True, kw_only=True)
class Workflow:
    """The phases that the emulation runs."""

    generate_data: bool = False
    train: bool = True
    evaluation: bool = False
    checkpoint: bool = False
    profiling: bool = False


@dataclass(frozen=True, kw_only=True)
class Parallelism:
    """How a model is spread over the ranks."""

    tensor: ModelSize = 1
    pipeline: ModelSize = 1
    data: CountOrUnset = -1
    zero_stage: Annotated[int, Meta(ge=0, le=3)] = 0


@dataclass(frozen=True, kw_only=True)
class Transformer:
    """The sizes that a transformer's tensors follow from."""

    vocab_size: ModelSize = 32000
    hidden_size: ModelSize = 2048
    ffn_hidden_size: ModelSize = 8192
    num_attention_heads: ModelSize = 32
    num_kv_heads: ModelSize = 8


@dataclass(frozen=True, kw_only=True)
class Model:
    """The model whose checkpoints are written and read."""

    name: str = "default"
    type: str | None = None
    model_size_bytes: TensorBytes = 10240
    num_layers: Annotated[int, Meta(ge=-1, le=100_000)] = -1
    layer_parameters: tuple[TensorBytes, ...] = ()
    optimization_groups: tuple[TensorBytes, ...] = ()
    model_datatype: Datatype = "fp16"
    optimizer_datatype: Datatype = "fp32"
    parallelism: Parallelism = Parallelism()
    transformer: Transformer = Transformer()


@dataclass(frozen=True, kw_only=True)
class Hdf5:
    """The layout of HDF5 files."""

    chunk_dims: tuple[Dimension, ...] = ()
    max_shape: tuple[Dimension | None, ...] = ()
    num_dset_per_record: ModelSize = 1


@dataclass(frozen=True, kw_only=True)
class Column:
    """One column of a Parquet file."""

    name: str
    dtype: Literal[ElementType, "list", "string", "binary"] = "float32"
    size: Dimension = 1
    read: bool = True


@dataclass(frozen=True, kw_only=True)
class Parquet:
    """The layout of Parquet files."""

    columns: tuple[Column, ...] = ()
    row_group_size: PositiveCount = 1024
    generation_batch_size: Count = 0


@dataclass(frozen=True, kw_only=True)
class Dataset:
    """The generated files and their contents. `seed` and `compressibility` are unstall's own."""

    data_folder: str = "./data/"
    file_prefix: str = "img"
    format: Format = "tfrecord"
    num_files_train: FileCount = 8
    num_files_eval: FileCount = 0
    num_samples_per_file: PositiveCount = 1
    num_subfolders_train: FolderCount = 0
    num_subfolders_eval: FolderCount = 0
    record_length_bytes: Annotated[float, Meta(ge=1, le=MAX_SAMPLE_BYTES)] = 65536
    record_length_bytes_stdev: Annotated[float, Meta(ge=0, le=MAX_SAMPLE_BYTES)] = 0
    record_length_bytes_resize: BufferBytes = 0
    record_dims: tuple[Dimension, ...] = ()
    record_element_type: ElementType = "uint8"
    compression: Literal["none", "gzip", "lzf", "bz2", "zip", "xz"] = "none"
    compression_level: Annotated[int, Meta(ge=0, le=9)] = 4
    hdf5: Hdf5 = Hdf5()
    enable_chunking: bool = False
    chunk_size: BufferBytes = 0
    parquet: Parquet = Parquet()
    keep_files: bool = True
    skip_listing: bool = False
    listing_validation_interval: Count = 1000
    seed: Seed = 10
    compressibility: Fraction = 0
    """The part of the generated content that is zeros."""

    def files(self, split: Split) -> int:
        """Return the number of files in the split."""
        return self.num_files_train if split == "train" else self.num_files_eval

    def subfolders(self, split: Split) -> int:
        """Return the number of subfolders that the split's files are spread over; 0 means none."""
        return self.num_subfolders_train if split == "train" else self.num_subfolders_eval


@dataclass(frozen=True, kw_only=True)
class Reader:
    """How the files are read. `builtin` and `preprocess_cpu_time` are unstall's own."""

    data_loader: Literal["tensorflow", "pytorch", "builtin", "synthetic", "dali", "native_dali", "custom"] = (
        "tensorflow"
    )
    batch_size: PositiveCount = 1
    batch_size_eval: PositiveCount = 1
    read_threads: Threads = 1
    write_threads: Threads = 1
    prefetch_size: Count = 2
    computation_threads: Threads = 1
    transfer_size: BufferBytes | None = None
    shuffle_size: Count = 1024
    file_shuffle: Shuffle = "off"
    sample_shuffle: Shuffle = "off"
    read_type: Literal["on_demand", "memory"] = "on_demand"
    preprocess_time: Time = Time()
    preprocess_cpu_time: Time = Time()
    """Like `preprocess_time`, but spent on a core."""
    odirect: bool = False
    multiprocessing_context: Literal["fork", "spawn", "forkserver"] = "fork"
    pin_memory: bool = True
    transformed_record_dims: tuple[Dimension, ...] = ()
    transformed_record_element_type: ElementType = "uint8"

    def batch(self, split: Split) -> int:
        """Return the number of samples in one step on one rank."""
        return self.batch_size if split == "train" else self.batch_size_eval


@dataclass(frozen=True, kw_only=True)
class Train:
    """The training loop. `computation_cores` is unstall's own."""

    epochs: Annotated[int, Meta(ge=1, le=10**6)] = 1
    total_training_steps: CountOrUnset = -1
    computation_time: Time = Time()
    computation_cores: Annotated[float, Meta(ge=0, le=4096)] = 0
    """The host's cores that a step keeps busy, on average."""
    seed: Seed = 123
    seed_change_epoch: bool = True


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    """The passes over the evaluation files."""

    eval_time: Time = Time()
    eval_after_epoch: Count = 1
    epochs_between_evals: PositiveCount = 1


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    """When and how the model is saved and loaded."""

    checkpoint_folder: str = "./checkpoints/"
    checkpoint_after_epoch: Count = 1
    epochs_between_checkpoints: PositiveCount = 1
    steps_between_checkpoints: CountOrUnset = -1
    num_checkpoints_write: CheckpointCount = -1
    num_checkpoints_read: CheckpointCount = -1
    time_between_checkpoints: Annotated[float, Meta(ge=-1, le=MAX_SECONDS)] = -1
    fsync: bool = False
    rank_sync: bool = False
    recovery_rank_shift: bool = False
    randomize_tensor: bool = True
    mode: Literal["default", "subset"] = "default"


@dataclass(frozen=True, kw_only=True)
class StorageOptions:
    """The address, credentials and options of an object store."""

    access_key_id: str | None = None
    secret_access_key: str | None = None
    endpoint_url: str | None = None
    region: str = "us-east-1"
    s3_force_path_style: bool = False
    s3_max_attempts: ModelSize = 5
    columns: tuple[str, ...] = ()
    """The Parquet columns to read."""


@dataclass(frozen=True, kw_only=True)
class Storage:
    """Where the files are."""

    storage_type: Literal["local_fs", "parallel_fs", "s3", "aistore"] = "local_fs"
    storage_root: str = "./"
    storage_options: StorageOptions = StorageOptions()
    post_generation_settle_seconds: Seconds = 0


@dataclass(frozen=True, kw_only=True)
class Excluded:
    """The steps at each end of a pass that no figure counts."""

    exclude_start_steps: Count = 1
    exclude_end_steps: Count = 0


@dataclass(frozen=True, kw_only=True)
class Output:
    """Where the results go."""

    folder: str | None = None
    log_file: str = "dlio.log"
    metric: Excluded = Excluded()


@dataclass(frozen=True, kw_only=True)
class Target:
    """The least accelerator utilisation that passes."""

    au: Fraction = 0.9


@dataclass(frozen=True, kw_only=True)
class Profiling:
    """What `workflow.profiling` turns on."""

    profiler: Literal["iostat", "none", "darshan", "tensorboard"] = "iostat"
    iostat_devices: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Workload:
    """A whole workload, with its defaults filled in and older key names resolved."""

    model: Model = Model()
    framework: Literal["tensorflow", "pytorch"] = "tensorflow"
    workflow: Workflow = Workflow()
    dataset: Dataset = Dataset()
    reader: Reader = Reader()
    train: Train = Train()
    evaluation: Evaluation = Evaluation()
    checkpoint: Checkpoint = Checkpoint()
    storage: Storage = Storage()
    output: Output = Output()
    metric: Target = Target()
    profiling: Profiling = Profiling()

    @property
    def only_checkpoints(self) -> bool:
        """Return whether checkpoints are written and read with no training between them."""
        return self.workflow.checkpoint and not self.workflow.train

    @property
    def read_splits(self) -> tuple[Split, ...]:
        """Return the splits that the run reads."""
        return () if not self.workflow.train else ("train", "valid") if self.workflow.evaluation else ("train",)

    def step_time(self, split: Split) -> Time:
        """Return the time that the accelerator takes for one batch of the split."""
        return self.train.computation_time if split == "train" else self.evaluation.eval_time

    def steps(self, split: Split, ranks: int) -> int:
        """Return the number of steps that each rank can take in one pass over the split's files."""
        return self.dataset.files(split) * self.dataset.num_samples_per_file // self.reader.batch(split) // ranks

    def planned_steps(self, split: Split, ranks: int) -> int:
        """Return the number of steps in one pass, with `total_training_steps` taking precedence for training."""
        limit = self.train.total_training_steps
        return limit if split == "train" and limit > 0 else self.steps(split, ranks)
