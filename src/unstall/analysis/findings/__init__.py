"""Name the causes of lost time, growing memory and damaged data. Each is one class in `rules/`; see `base.Finding`."""
