"""The guard for Lightning and for Keras."""
