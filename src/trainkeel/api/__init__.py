"""The assembled config, the model registry, and train, check and load."""
