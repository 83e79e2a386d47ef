"""Hook the loader libraries. Each file's `adapt(module)` runs after the import that the library's record names.

A library whose record lists `loaders` needs no file here, because `generic.py` times those classes.
"""
