"""Pure functions from a run to its figures. No I/O and no clock."""
