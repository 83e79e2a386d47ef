"""The figures of an emulation, and the files in which DLIO's users expect to find them."""
