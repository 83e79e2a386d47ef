"""Record a loader's pipeline as a graph, with the time, count and structure of the elements at each node."""
