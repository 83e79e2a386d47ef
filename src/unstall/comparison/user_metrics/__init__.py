"""Read the user's own metrics from a file or from Python records. docs/compare.md gives the accepted forms."""
