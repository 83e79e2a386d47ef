"""Read the program's objects and frames without running any of its code."""
