"""Build the document of a run and render it. Export a run as CSV, a graph file or a trace."""
