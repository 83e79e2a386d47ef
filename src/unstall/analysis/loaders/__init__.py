"""Build each loader's figures, and the profile that findings and predictions read."""
