"""Errors, units and wording that every other package uses. It needs only the standard library."""
