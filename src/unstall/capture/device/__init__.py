"""Measure what the input costs a CUDA device, with events on its stream. Nothing here synchronises or starts CUDA."""
