"""Follow a run that is still growing, from outside its processes."""
