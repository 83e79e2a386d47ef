"""Turn a recorded run into its report, with pure functions that use no I/O and no clock.

`summary.analyse` is the entry point and `result.Report` is what it returns. The data passes through the folders in this
order, and each imports only the ones before it: `system`, `batches`, `stages`, `loaders`, `what_if`, `findings`.
"""
