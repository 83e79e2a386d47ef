"""Connect the things that give batches to the recorder: iterators, `unstall.watch`, `--source` and coroutines."""
