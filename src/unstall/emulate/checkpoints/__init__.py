"""Checkpoints: which files each rank writes, and saving and loading them in torch's or TensorFlow's format."""
