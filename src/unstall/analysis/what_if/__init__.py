"""Predict a loader's speed after a change, by replaying its recorded costs. docs/what-if.md gives the method."""
