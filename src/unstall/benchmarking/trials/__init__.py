"""Run one trial of a loader under capture. Nothing here chooses what to try or judges the outcome.

`runner` and what it imports are loaded in the measured process, before the user's file. They must not import NumPy or
a framework, which would fix thread counts and move the memory baseline.
"""
