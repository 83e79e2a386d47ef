"""Take snapshots of a few batches and of the process that made them. They are the evidence for the findings."""
