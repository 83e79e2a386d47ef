"""An emulated workload. The fields are the keys of a workload file, with DLIO's names and defaults."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

Split = Literal["train", "valid"]
Shuffle = Literal["off", "seed", "random"]
Format = Literal[
    "npz", "npy", "hdf5", "jpeg", "png", "csv", "tfrecord", "indexed_binary", "mmap_indexed_binary", "synthetic",
    "parquet",
]  # fmt: skip
Datatype = Literal["int8", "uint8", "fp16", "bf16", "fp32", "fp64"]


@dataclass(frozen=True, kw_only=True)
class Time:
    """Seconds, drawn afresh for each use. A normal one without `stdev` is constant."""

    type: Literal["normal", "uniform", "gamma", "exponential", "poisson"] = "normal"
    mean: float = 0
    stdev: float = 0
    min: float = 0
    max: float = 0
    shape: float = 0
    scale: float = 0
    lam: float = 0

    @property
    def expected(self) -> float:
        """The mean of the distribution."""
        means = {"normal": self.mean, "uniform": (self.min + self.max) / 2, "gamma": self.shape * self.scale}
        return {**means, "exponential": self.scale, "poisson": self.lam}[self.type]

    @property
    def is_zero(self) -> bool:
        """Whether every draw is."""
        return not self.expected and not self.stdev


@dataclass(frozen=True, kw_only=True)
class Workflow:
    """The phases."""

    generate_data: bool = False
    train: bool = True
    evaluation: bool = False
    checkpoint: bool = False
    profiling: bool = False


@dataclass(frozen=True, kw_only=True)
class Parallelism:
    """How a model is spread over the ranks."""

    tensor: int = 1
    pipeline: int = 1
    data: int = -1
    zero_stage: int = 0


@dataclass(frozen=True, kw_only=True)
class Transformer:
    """The sizes that a transformer's tensors follow from."""

    vocab_size: int = 32000
    hidden_size: int = 2048
    ffn_hidden_size: int = 8192
    num_attention_heads: int = 32
    num_kv_heads: int = 8


@dataclass(frozen=True, kw_only=True)
class Model:
    """What is checkpointed."""

    name: str = "default"
    type: str | None = None
    model_size_bytes: int = 10240
    num_layers: int = -1
    layer_parameters: tuple[int, ...] = ()
    optimization_groups: tuple[int, ...] = ()
    model_datatype: Datatype = "fp16"
    optimizer_datatype: Datatype = "fp32"
    parallelism: Parallelism = Parallelism()
    transformer: Transformer = Transformer()


@dataclass(frozen=True, kw_only=True)
class Hdf5:
    """The layout of HDF5 files."""

    chunk_dims: tuple[int, ...] = ()
    max_shape: tuple[int | None, ...] = ()
    num_dset_per_record: int = 1


@dataclass(frozen=True, kw_only=True)
class Column:
    """One column of a Parquet file."""

    name: str
    dtype: str = "float32"
    size: int = 1
    read: bool = True


@dataclass(frozen=True, kw_only=True)
class Parquet:
    """The layout of Parquet files."""

    columns: tuple[Column, ...] = ()
    row_group_size: int = 1024
    generation_batch_size: int = 0


@dataclass(frozen=True, kw_only=True)
class Dataset:
    """The files. `seed` and `compressibility` are unstall's own."""

    data_folder: str = "./data/"
    file_prefix: str = "img"
    format: Format = "tfrecord"
    num_files_train: int = 8
    num_files_eval: int = 0
    num_samples_per_file: int = 1
    num_subfolders_train: int = 0
    num_subfolders_eval: int = 0
    record_length_bytes: float = 65536
    record_length_bytes_stdev: float = 0
    record_length_bytes_resize: int = 0
    record_dims: tuple[int, ...] = ()
    record_element_type: str = "uint8"
    compression: Literal["none", "gzip", "lzf", "bz2", "zip", "xz"] = "none"
    compression_level: int = 4
    hdf5: Hdf5 = Hdf5()
    enable_chunking: bool = False
    chunk_size: int = 0
    parquet: Parquet = Parquet()
    keep_files: bool = True
    skip_listing: bool = False
    listing_validation_interval: int = 1000
    seed: int = 10
    compressibility: float = 0
    """The part of the generated content that is zeros."""

    def files(self, split: Split) -> int:
        """How many the split has."""
        return self.num_files_train if split == "train" else self.num_files_eval

    def subfolders(self, split: Split) -> int:
        """As given."""
        return self.num_subfolders_train if split == "train" else self.num_subfolders_eval


@dataclass(frozen=True, kw_only=True)
class Reader:
    """How the files are read. `builtin` and `preprocess_cpu_time` are unstall's own."""

    data_loader: Literal["tensorflow", "pytorch", "builtin", "synthetic", "dali", "native_dali", "custom"] = (
        "tensorflow"
    )
    batch_size: int = 1
    batch_size_eval: int = 1
    read_threads: int = 1
    write_threads: int = 1
    prefetch_size: int = 2
    computation_threads: int = 1
    transfer_size: int | None = None
    shuffle_size: int = 1024
    file_shuffle: Shuffle = "off"
    sample_shuffle: Shuffle = "off"
    read_type: Literal["on_demand", "memory"] = "on_demand"
    preprocess_time: Time = Time()
    preprocess_cpu_time: Time = Time()
    """Like `preprocess_time`, but spent on a core."""
    odirect: bool = False
    multiprocessing_context: Literal["fork", "spawn", "forkserver"] = "fork"
    pin_memory: bool = True
    transformed_record_dims: tuple[int, ...] = ()
    transformed_record_element_type: str = "uint8"

    def batch(self, split: Split) -> int:
        """The samples of one step on one rank."""
        return self.batch_size if split == "train" else self.batch_size_eval


@dataclass(frozen=True, kw_only=True)
class Train:
    """The training loop. `computation_cores` is unstall's own."""

    epochs: int = 1
    total_training_steps: int = -1
    computation_time: Time = Time()
    computation_cores: float = 0
    """The host's cores that a step keeps busy, on average."""
    seed: int = 123
    seed_change_epoch: bool = True


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    """The passes over the evaluation files."""

    eval_time: Time = Time()
    eval_after_epoch: int = 1
    epochs_between_evals: int = 1


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    """When and how the model is saved and loaded."""

    checkpoint_folder: str = "./checkpoints/"
    checkpoint_after_epoch: int = 1
    epochs_between_checkpoints: int = 1
    steps_between_checkpoints: int = -1
    num_checkpoints_write: int = -1
    num_checkpoints_read: int = -1
    time_between_checkpoints: float = -1
    fsync: bool = False
    rank_sync: bool = False
    recovery_rank_shift: bool = False
    randomize_tensor: bool = True
    mode: Literal["default", "subset"] = "default"


@dataclass(frozen=True, kw_only=True)
class StorageOptions:
    """For an object store."""

    access_key_id: str | None = None
    secret_access_key: str | None = None
    endpoint_url: str | None = None
    region: str = "us-east-1"
    s3_force_path_style: bool = False
    s3_max_attempts: int = 5
    columns: tuple[str, ...] = ()
    """The Parquet columns to read."""


@dataclass(frozen=True, kw_only=True)
class Storage:
    """Where the files are."""

    storage_type: Literal["local_fs", "parallel_fs", "s3", "aistore"] = "local_fs"
    storage_root: str = "./"
    storage_options: StorageOptions = StorageOptions()
    post_generation_settle_seconds: float = 0


@dataclass(frozen=True, kw_only=True)
class Excluded:
    """The steps of a block that no figure counts."""

    exclude_start_steps: int = 1
    exclude_end_steps: int = 0


@dataclass(frozen=True, kw_only=True)
class Output:
    """Where the results go."""

    folder: str | None = None
    log_file: str = "dlio.log"
    metric: Excluded = Excluded()


@dataclass(frozen=True, kw_only=True)
class Target:
    """The least accelerator utilisation that passes."""

    au: float = 0.9


@dataclass(frozen=True, kw_only=True)
class Profiling:
    """What `workflow.profiling` turns on."""

    profiler: Literal["iostat", "none", "darshan", "tensorboard"] = "iostat"
    iostat_devices: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Workload:
    """All of it, with defaults and old names resolved."""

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
        """Whether checkpoints are written and read with no training between them."""
        return self.workflow.checkpoint and not self.workflow.train

    @property
    def read_splits(self) -> tuple[Split, ...]:
        """Those that the run reads."""
        return () if not self.workflow.train else ("train", "valid") if self.workflow.evaluation else ("train",)

    def step_time(self, split: Split) -> Time:
        """What the accelerator takes for a batch."""
        return self.train.computation_time if split == "train" else self.evaluation.eval_time

    def steps(self, split: Split, ranks: int) -> int:
        """Those that the files give in one pass, on every rank."""
        return self.dataset.files(split) * self.dataset.num_samples_per_file // self.reader.batch(split) // ranks

    def planned_steps(self, split: Split, ranks: int) -> int:
        """The same, with the limit on training steps."""
        limit = self.train.total_training_steps
        return limit if split == "train" and limit > 0 else self.steps(split, ranks)
