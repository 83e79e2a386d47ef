"""Measure a process tree, its machine and its GPUs from outside, and write the readings to the system stream."""
