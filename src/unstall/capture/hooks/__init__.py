"""Get between the program and its functions, imports and builtins, in ways that the program cannot tell."""
