"""Predict a loader's speed after a change, by replaying its recorded costs through a model of its queues."""
