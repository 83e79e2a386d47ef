"""Lay a run out over time, for the trace and the HTML report."""
