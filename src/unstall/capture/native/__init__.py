"""The C library that `--io` preloads to log file calls, and the Python code that loads and controls it."""
