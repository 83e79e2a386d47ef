"""Render a report. Each module turns it into one format and returns the text."""
