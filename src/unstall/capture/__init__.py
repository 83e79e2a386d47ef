"""Record a run.

All but `outside/` runs inside the user's processes, possibly in an environment where unstall is not
installed. It imports the standard library only, and reaches a library only after the program imports it.
"""
