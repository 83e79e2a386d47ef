"""Benchmark loaders with no model. `trials/` runs one repeat, and the modules here plan and summarise the repeats."""
