"""The rules of docs/findings.md. Each is a pure function from a `Subject` to a `Fault` or None, and has no prose."""
