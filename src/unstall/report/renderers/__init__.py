"""One renderer for each output format. A renderer knows the blocks of a document, and nothing about results."""
