"""Lay a run out as tracks of slices and counters on one clock, for a trace viewer."""
