"""From data sets to the batches that a model takes."""
