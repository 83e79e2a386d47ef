"""Measure rates and utilisation from inside a training loop, without a recording."""
