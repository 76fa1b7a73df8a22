"""What a run stores: the checkpoint file, how its weights fit a model, and the run's folder."""
