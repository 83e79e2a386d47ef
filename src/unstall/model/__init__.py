"""Plain frozen records that the layers pass to each other."""
