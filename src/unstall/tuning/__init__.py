"""Choose the loader settings that `tune` tries, and judge them. docs/benchmarking.md gives the method."""
