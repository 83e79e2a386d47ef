"""Rank results, gate one against another, and follow them over time. docs/compare.md gives the method."""
