"""Write and read the run folder. docs/development.md describes what is on disk."""
