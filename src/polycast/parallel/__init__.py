"""Where batches of work run: here, or on the caller's executor; with or without a checkpoint."""
