"""What can be drawn of a run, in a size that does not grow with it."""
