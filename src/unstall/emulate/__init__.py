"""Emulate the I/O of training from a workload file, as DLIO does, and profile it.

`job` runs a workload. `config` reads the workload, `preflight` checks it, and `loop` takes its steps, with batches
from `loaders` and files from `data`, `checkpoints` and `storage`. `outputs` writes DLIO's results.
"""
