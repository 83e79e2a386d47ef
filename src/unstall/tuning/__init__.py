"""Choose the loader settings that `tune` tries, and judge them. docs/tune.md gives the method."""
