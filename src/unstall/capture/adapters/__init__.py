"""One module for each library whose loaders are found without help. Each has `adapt(module)`."""
