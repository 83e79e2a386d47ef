"""Rank results, gate them against a baseline, and follow them over time. docs/compare.md gives the method."""
