"""Divide a loader's time among the functions and graph nodes that produce its batches."""
