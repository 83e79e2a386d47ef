"""Time the training loop's waits, and write them to this process's stream.

A process has one `ProcessRecorder`, which has a `LoaderRecorder` for each loader and an `Epoch` for each pass over one.
The other modules follow a batch where the loop does not simply call `next()`: into worker processes, through a
prefetch thread or asyncio's tasks, and into the assignment that frees the batch before it.
"""
