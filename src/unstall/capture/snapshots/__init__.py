"""Look closely at a few batches, and at the process that made them: the evidence for the findings."""
