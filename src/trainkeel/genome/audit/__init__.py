"""Finding the tracks that are probably wrong, from how they differ from a trained model."""
