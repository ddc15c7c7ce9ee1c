"""The potentials."""
