"""Record a run.

`launcher/` starts the program and watches it from outside. All the rest runs inside the user's processes, possibly in
an environment where unstall is not installed. It imports the standard library only, and reaches a library only after
the program has imported it.

A process joins a run in `attach`. `adapters/` and `sources/` then use `hooks/` to send each loader's calls to
`recorder/`, which times them, while `sampler/` finds out where that time goes.
"""
