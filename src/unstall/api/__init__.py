"""The functions that `unstall` exports. docs/reference.md describes them."""
