"""Write and read the run folder. docs/run-format.md describes what is on disk."""
