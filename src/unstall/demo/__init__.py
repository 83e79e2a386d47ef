"""What `unstall demo` runs."""
