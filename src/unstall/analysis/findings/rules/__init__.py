"""Every subclass of `Finding` in a module of this folder is checked on every run, and listed in docs/findings.md."""
