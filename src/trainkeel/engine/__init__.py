"""The training loop and the run folder. Nothing here knows what an atom is."""
