"""Generate, find and read datasets in DLIO's layout and formats.

The profiler treats this package as the user's own code, so its function names appear as stages in reports.
"""
