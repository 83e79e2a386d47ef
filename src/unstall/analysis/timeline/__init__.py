"""A run over time, in a size that does not grow with the run.

`tracks.py` is the model: each thread's calls on one clock, and the choice of those that stay in a long run.
`counters.py` has the figures over time. Two layouts read them: `overview.py` for the HTML page, and
`trace_layout.py` for the Perfetto trace.
"""
