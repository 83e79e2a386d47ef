"""Sort the recorded calls by loader, and time each batch."""
